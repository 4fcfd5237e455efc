"""The objects of a `save` or `load` call by kind, and their tensors by name, whether they are prepared or not."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.engines.boundary import engine_of
from shardwright.engines.contents import survey_prepared
from shardwright.engines.weights import Span, Weight, weight_of
from shardwright.errors import ShardwrightError
from shardwright.nested import is_distributed, local
from shardwright.normalization.wrappers import unwrap
from shardwright.paths import join, shown
from shardwright.planning.dtypes import is_quantized
from shardwright.planning.survey import MARK, survey
from shardwright.training.changes import refresh_records
from shardwright.training.ema import EMA
from shardwright.training.loader import PreparedLoader
from shardwright.training.scheduler import is_scheduler

KINDS = ("model", "optimizer", "EMA", "scheduler", "loader", "other object")


def by_kind(objects: Sequence[Any], call: str) -> dict[str, list[Any]]:
    kinds: dict[str, list[Any]] = {kind: [] for kind in KINDS}
    for number, thing in enumerate(objects, 2):
        if thing is not None:
            kinds[_kind(thing, f"argument {number} of {call}")].append(thing)
    return kinds


def _kind(thing: Any, where: str) -> str:
    for kind, base in (("model", nn.Module), ("optimizer", Optimizer), ("EMA", EMA), ("loader", PreparedLoader)):
        if isinstance(thing, base):
            return kind
    if not all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict")):
        raise ShardwrightError(
            f"{where} is a {type(thing).__name__}, which has no state_dict() and load_state_dict().",
            "Prepare a loader first; put plain values in extras=.",
        )
    return "scheduler" if is_scheduler(thing) else "other object"


@dataclass(eq=False)
class Slot:
    """A weight or a buffer."""

    keys: list[str]
    tensor: torch.Tensor
    trains: bool = False
    weight: Weight | None = None  # if an engine runs it

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape if self.weight else self.tensor.shape)

    @property
    def span(self) -> Span:
        return self.weight.span if self.weight else (0, self.tensor.numel())

    @property
    def part(self) -> torch.Tensor:
        return self.weight.engine.part(self.weight) if self.weight else local(self.tensor)

    @property
    def shards(self) -> int:
        """Among how many ranks one copy is divided."""
        return self.weight.engine.shards if self.weight and self.weight.split else 1


def slot_of(weight: Weight) -> Slot:
    return Slot(weight.keys, weight.param, weight.trains, weight)


def slots_of(model: nn.Module) -> list[Slot]:
    """What the model holds now. Frozen quantized weights are left out: their format is their library's."""
    if engine := engine_of(model):
        refresh_records(engine)
        found = survey_prepared(engine.module)
    else:
        found = survey(unwrap(model), {}).tensors
    slots = []
    for each in found:
        if not each.saved or each.kind == "tensor":
            continue
        if weight := weight_of(each.tensor):
            slots.append(Slot(each.saved, weight.param, weight.trains or weight.param.requires_grad, weight))
        elif each.tensor.is_meta or is_distributed(each.tensor):
            raise ShardwrightError(f"{shown(each.path)} has no whole value here.", "Pass the model to prepare().")
        else:
            slots.append(Slot(each.saved, each.tensor, each.tensor.requires_grad))
    return [slot for slot in slots if slot.trains or not is_quantized(slot.tensor)]


def first_slots_of(model: nn.Module) -> list[Slot]:
    """What the model held at `prepare`, without any quantized weight. A checkpoint without `live` holds these."""
    slots = slots_of(model)
    if engine := engine_of(model):
        slots = [slot_of(weight) for weight in (*engine.weights, *engine.borrowed) if not weight.engine.adopter]
        slots += [Slot(found.saved, getattr(*found.homes[0])) for found in engine.first_buffers]
    return [slot for slot in slots if not is_quantized(slot.tensor)]


def empty_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The buffers that are registered as None, by key."""
    found: dict[str, tuple[nn.Module, str]] = {}
    for path, module in unwrap(model).named_modules():
        found |= {join(path, name): (module, name) for name, value in module._buffers.items() if value is None}
    return found


def editing(slots: Sequence[Slot]) -> list[AbstractContextManager[None]]:
    engines = dict.fromkeys(slot.weight.engine for slot in slots if slot.weight)
    return [engine.editing() for engine in engines] or [nullcontext()]


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    modules = unwrap(model).named_modules()
    return {key: module for key, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state}


def named_slots(
    optimizer: Optimizer, models: Sequence[nn.Module], live: bool = True
) -> tuple[dict[str, Slot], list[str]]:
    """Its tensors by name, in its order, and the names of those that belong to no model.

    Without `live`, parameters that were added to a model after `prepare` count as belonging to none.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    engines = dict.fromkeys(weight.engine for param in params if (weight := weight_of(param)))
    adopters = [engine.adopter() if live and engine.adopter else engine for engine in engines]
    prepared = [engine.module for engine in adopters if engine and MARK in vars(engine.module)]
    homes: dict[int, tuple[nn.Module, Slot]] = {}
    for model in dict.fromkeys([*prepared, *(model for model in models if not engine_of(model))]):
        for slot in slots_of(model) if live else first_slots_of(model):
            if id(slot.tensor) not in homes or (slot.weight and slot.weight.engine.module is model):
                homes[id(slot.tensor)] = model, slot
    named: dict[str, Slot] = {}
    owners: dict[int, int] = {}
    outside: list[str] = []
    for param in params:
        weight = weight_of(param)
        if home := homes.get(id(weight.param if weight else param)):
            number = owners.setdefault(id(home[0]), len(owners))
            named[f"{number}:{home[1].key}" if number else home[1].key] = home[1]
        elif weight and MARK in vars(weight.engine.module):  # frozen and quantized, or no longer in its model
            number = owners.setdefault(id(weight.engine.module), len(owners))
            key = weight.key if is_quantized(weight.param) else f"removed {weight.key}"
            named[f"{number}:{key}" if number else key] = slot_of(weight)
        else:
            outside.append(f"outside tensor {len(outside)}")
            named[outside[-1]] = slot_of(weight) if weight else Slot([outside[-1]], param, True)
    return named, outside
