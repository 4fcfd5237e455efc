"""Lets an optimizer that knows its parameters by identity, as in `param in self.no_decay`, know their stand-ins."""

import copy
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

_OF_TORCH = ("state", "param_groups", "params")


def _tables(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], str, Any]]:
    for table in (vars(optimizer), *optimizer.param_groups):
        yield from ((table, name, value) for name, value in list(table.items()) if name not in _OF_TORCH)


def _stand_in_for(key: object, stand_ins: Mapping[int, torch.Tensor]) -> object | None:
    """Returns the stand-in for a parameter, and the stand-in's id for a parameter's id."""
    if type(key) is int:
        return id(stand_ins[key]) if key in stand_ins else None
    return stand_ins.get(id(key))


def _may_be_a_parameter(item: object) -> bool:
    return type(item) is int or isinstance(item, torch.Tensor)


def add_to_lookups(optimizer: Optimizer, stand_ins: Mapping[int, torch.Tensor]) -> None:
    """Adds the stand-ins, given by their parameters' ids, to each dict and set that has the parameters."""
    for table, name, value in _tables(optimizer):
        if not isinstance(value, (dict, set, frozenset)):
            continue
        pairs = [(key, new) for key in value if (new := _stand_in_for(key, stand_ins)) is not None and new not in value]
        if pairs and isinstance(value, dict):
            table[name] = copy.copy(value)  # the script may have the same object
            table[name].update({new: value[key] for key, new in pairs})
        elif pairs:
            table[name] = value.union(new for _, new in pairs)  # type: ignore[union-attr]


@contextmanager
def in_lists(optimizer: Optimizer, stand_ins: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Puts the stand-ins in place of their parameters in the optimizer's own lists."""
    replaced = []
    for table, name, value in _tables(optimizer):
        if type(value) in (list, tuple) and value and _may_be_a_parameter(value[0]):
            found = [_stand_in_for(item, stand_ins) for item in value]
            if any(new is not None for new in found):
                table[name] = type(value)(item if new is None else new for item, new in zip(value, found, strict=True))
                replaced.append((table, name, value))
    try:
        yield
    finally:
        for table, name, value in replaced:
            table[name] = value


def _manager_of(optimizer: Optimizer) -> Any:
    manager = vars(optimizer).get("mng")
    return manager if type(manager).__module__.startswith("bitsandbytes.") else None


@contextmanager
def at_new_places(optimizer: Optimizer, kept: list[list[bool]]) -> Iterator[None]:
    """Moves bitsandbytes' settings that go by a parameter's place, while each group holds only those that are kept."""
    if (manager := _manager_of(optimizer)) is None:
        yield
        return
    before, manager.index2config = manager.index2config, {}
    for (group, place), config in before.items():
        if group < len(kept) and place < len(kept[group]) and kept[group][place]:
            manager.index2config[group, sum(kept[group][:place])] = config
    try:
        yield
    finally:
        manager.index2config = before


def follow_overrides(optimizer: Optimizer, stand_ins: Mapping[int, torch.Tensor]) -> None:
    """Gives the stand-ins bitsandbytes' settings for single parameters, such as a `StableEmbedding`'s 32-bit state."""
    if (manager := _manager_of(optimizer)) is None:
        return
    by_module = {id(getattr(module, name)): config for module, name, config in manager.module_weight_config_triple}
    for key, config in {**manager.pid2config, **by_module}.items():
        if (stand_in := stand_ins.get(key)) is not None:
            if id(stand_in) not in manager.pid2config:  # the table outlives the tensor, whose id is then used again
                weakref.finalize(stand_in, manager.pid2config.pop, id(stand_in), None)
            manager.pid2config[id(stand_in)] = config


@contextmanager
def known_as_their_parameters(optimizer: Optimizer, stand_ins: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Does all of the above for one step. The stand-ins must be the same objects at every step."""
    add_to_lookups(optimizer, stand_ins)
    follow_overrides(optimizer, stand_ins)
    with in_lists(optimizer, stand_ins):
        yield
