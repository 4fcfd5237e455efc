"""The random state that decides an epoch's order, and the seeds of loader workers."""

import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shardwright.distributed.rng import seed_host


def shufflers_of(loader: DataLoader[Any]) -> list[Any]:
    """Returns the objects that may shuffle: the samplers, however nested, and a stream."""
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


def _attributes(loader: DataLoader[Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    yield "loader.generator", vars(loader), "generator"
    for number, thing in enumerate(shufflers_of(loader)):
        yield from ((f"{number}.{name}", vars(thing), name) for name in vars(thing))


def capture_samplers(loader: DataLoader[Any]) -> dict[str, Any]:
    """Returns the generators, seeds and epoch counters that the loader and its shufflers keep for themselves."""
    state: dict[str, Any] = {}
    for key, owner, name in _attributes(loader):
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
    for key, shuffler in _epoch_properties(loader):
        state[key] = shuffler.epoch
    return state


def _epoch_properties(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the shufflers whose epoch is no plain attribute, such as a `datasets` stream's in shared memory."""
    for number, shuffler in enumerate(shufflers_of(loader)):
        if (
            hasattr(shuffler, "set_epoch")
            and "epoch" not in vars(shuffler)
            and isinstance(getattr(shuffler, "epoch", None), int)
        ):
            yield f"{number}.set_epoch", shuffler


def reseed_samplers(loader: DataLoader[Any], seed: int) -> None:
    for _, owner, name in _attributes(loader):
        value = owner[name]
        if isinstance(value, torch.Generator):
            value.manual_seed(seed)
        elif isinstance(value, (random.Random, numpy.random.RandomState)):
            value.seed(seed % 2**32)
        elif isinstance(value, numpy.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed).state


def restore_samplers(loader: DataLoader[Any], state: dict[str, Any]) -> None:
    for key, shuffler in _epoch_properties(loader):
        if key in state and shuffler.epoch != state[key]:
            shuffler.set_epoch(state[key])
    for key, owner, name in list(_attributes(loader)):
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


class SeededIndices(list[Any]):
    """A batch's indices, with the seed for loading it."""

    seed = 0


class ReseedingDataset(Dataset[Any]):
    """Seeds the worker for each batch, so that augmentations do not depend on where a run was resumed."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitems__(self, indices: SeededIndices) -> Any:
        seed_host(indices.seed)
        fetch = getattr(self._dataset, "__getitems__", None)
        return fetch(list(indices)) if fetch else [self._dataset[index] for index in indices]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, SeededIndices):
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
