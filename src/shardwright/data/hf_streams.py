"""What a loader must know about Hugging Face `datasets` streams. The private names that we read of theirs are here.

A stream is a tree of steps, each holding the step below as `ex_iterable` or `ex_iterables`.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy
from torch.utils.data import IterableDataset

from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError

_MODULE = "datasets.iterable_dataset"


def _is_stream(thing: object) -> bool:
    module = sys.modules.get(_MODULE)  # there can be none unless the user has imported it
    return module is not None and isinstance(thing, module.IterableDataset)


def _streams(dataset: object, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """The dataset itself, or the streams that it wraps, as a `ChainDataset` or a user's packing dataset does."""
    if _is_stream(dataset):
        yield dataset
    elif isinstance(dataset, IterableDataset) and id(dataset) not in above:
        for value in getattr(dataset, "__dict__", {}).values():
            is_group = isinstance(value, (list, tuple)) and value and isinstance(value[0], IterableDataset)
            for inner in value if is_group else [value]:
                yield from _streams(inner, (*above, id(dataset)))


def _steps(step: Any) -> Iterator[Any]:
    yield step
    if hasattr(step, "ex_iterable"):
        yield from _steps(step.ex_iterable)
    for below in getattr(step, "ex_iterables", ()):
        yield from _steps(below)


def _all_steps(dataset: object) -> list[Any]:
    return [step for stream in _streams(dataset) for step in _steps(stream._ex_iterable)]


def has_shuffle_buffer(dataset: object) -> bool:
    """A stream's `state_dict` counts the samples in its buffer as given, so it cannot be resumed by that."""
    return any(isinstance(step, sys.modules[_MODULE].BufferShuffledExamplesIterable) for step in _all_steps(dataset))


def shuffle_digest(dataset: object) -> int | None:
    """A number for the seeds of `shuffle()` and `interleave_datasets()`. Without `seed=` it differs by process."""
    generators = [getattr(step, "generator", None) for step in _all_steps(dataset)]
    states = [each.bit_generator.state for each in generators if isinstance(each, numpy.random.Generator)]
    return digest(states) % 10**9 if states else None


def is_split_among_ranks(dataset: object, mesh: Mesh) -> bool:
    """Whether `split_dataset_by_node` has given each rank a part of its own. Every rank calls it."""
    splits = [stream._distributed for stream in _streams(dataset)]
    if not splits or mesh.data.size == 1:
        return False
    mine = [(split.rank, split.world_size) if split else (0, 1) for split in splits]
    # For each stream, the number of different parts that the ranks hold.
    counts = {len(set(parts)) for parts in zip(*mesh.control.gather("prepare()", mine), strict=False)}
    if counts not in ({1}, {mesh.data.size}):
        raise ShardwrightError(
            "split_dataset_by_node() has split the loader's data, but some of it is still the same on several ranks.",
            f"Split every stream with rank=world().rank and world_size={mesh.data.size}, "
            "or leave the split to prepare().",
        )
    return counts == {mesh.data.size}


def with_own_position(dataset: Any) -> Any:
    """A stream keeps its position in its steps, so each pass reads a copy of them. Other datasets are left as is."""
    if not _is_stream(dataset):
        return dataset
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset), _ex_iterable=_copy_steps(dataset._ex_iterable))
    return twin


def _copy_steps(step: Any) -> Any:
    twin = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        twin.ex_iterable = _copy_steps(step.ex_iterable)
    if hasattr(step, "ex_iterables"):
        twin.ex_iterables = [_copy_steps(below) for below in step.ex_iterables]
    return twin
