"""The random state that decides an epoch's order, and the seeds of loader workers."""

import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shardwright.distributed.rng import seed_host


def shufflers(loader: DataLoader[Any]) -> list[Any]:
    """The objects that may shuffle: the samplers, however nested, and a stream."""
    found: list[Any] = []
    pending: list[Any] = [loader.batch_sampler, loader.sampler]
    if isinstance(loader.dataset, IterableDataset):
        pending.append(loader.dataset)
    while pending:
        thing = pending.pop(0)
        if hasattr(thing, "__dict__") and not any(thing is seen for seen in found):
            found.append(thing)
            pending += [vars(thing).get(name) for name in ("sampler", "batch_sampler")]
    return found


def _slots(loader: DataLoader[Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    yield "loader.generator", vars(loader), "generator"
    for number, thing in enumerate(shufflers(loader)):
        yield from ((f"{number}.{name}", vars(thing), name) for name in vars(thing))


def capture_own(loader: DataLoader[Any]) -> dict[str, Any]:
    """The generators, seeds and epoch counters that the loader's parts keep for themselves."""
    state: dict[str, Any] = {}
    for key, owner, name in _slots(loader):
        value = owner[name]
        if isinstance(value, torch.Generator):
            state[key] = value.get_state()
        elif isinstance(value, random.Random):
            state[key] = value.getstate()
        elif isinstance(value, numpy.random.Generator):
            state[key] = value.bit_generator.state
        elif isinstance(value, numpy.random.RandomState):
            state[key] = value.get_state()
        elif isinstance(value, int) and name.strip("_").endswith(("seed", "epoch")):
            state[key] = value
    for key, part in _epoch_properties(loader):
        state[key] = part.epoch
    return state


def _epoch_properties(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    """The parts whose epoch is no plain attribute. A `datasets` stream keeps it in memory shared with the workers."""
    for number, part in enumerate(shufflers(loader)):
        if hasattr(part, "set_epoch") and "epoch" not in vars(part) and isinstance(getattr(part, "epoch", None), int):
            yield f"{number}.set_epoch", part


def reseed_own(loader: DataLoader[Any], seed: int) -> None:
    for _, owner, name in _slots(loader):
        value = owner[name]
        if isinstance(value, torch.Generator):
            value.manual_seed(seed)
        elif isinstance(value, (random.Random, numpy.random.RandomState)):
            value.seed(seed % 2**32)
        elif isinstance(value, numpy.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed).state


def restore_own(loader: DataLoader[Any], state: dict[str, Any]) -> None:
    for key, part in _epoch_properties(loader):
        if key in state and part.epoch != state[key]:
            part.set_epoch(state[key])
    for key, owner, name in list(_slots(loader)):
        if key not in state:
            continue
        value = owner[name]
        if isinstance(value, (torch.Generator, numpy.random.RandomState)):
            value.set_state(state[key])
        elif isinstance(value, random.Random):
            value.setstate(state[key])
        elif isinstance(value, numpy.random.Generator):
            value.bit_generator.state = state[key]
        elif isinstance(state[key], int):
            owner[name] = state[key]


class Ticket(list[Any]):
    """A batch's indexes, with the seed for loading it."""

    seed = 0


class Reseeding(Dataset[Any]):
    """Seeds the worker for each batch, so that augmentations do not depend on where a run was resumed."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitems__(self, ticket: Ticket) -> Any:
        seed_host(ticket.seed)
        fetch = getattr(self._dataset, "__getitems__", None)
        return fetch(list(ticket)) if fetch else [self._dataset[index] for index in ticket]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Ticket):
            seed_host(index.seed)
            (index,) = index
        return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)

    # A `worker_init_fn` reaches the dataset through us.
    def __getattr__(self, name: str) -> Any:
        if name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)
