"""The internals of Hugging Face `datasets` streams that a prepared loader relies on.

A *stream* is a `datasets.IterableDataset`. It is a tree of *stages*, each of which holds those below it as
`ex_iterable` or `ex_iterables`. A leaf has neither.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy

from shardwright._compat.probes import require

_MODULE = "datasets.iterable_dataset"


def is_stream(thing: object) -> bool:
    datasets = sys.modules.get("datasets")  # there can be no stream unless the script has imported it
    return _MODULE in sys.modules and datasets is not None and isinstance(thing, datasets.IterableDataset)


def has_shuffle_buffer(stream: Any) -> bool:
    buffer = sys.modules[_MODULE].BufferShuffledExamplesIterable
    return any(isinstance(stage, buffer) for stage in _stages(stream._ex_iterable))


def generator_states(stream: Any) -> list[Any]:
    """Returns the states of the generators that `shuffle()` and `interleave_datasets()` have seeded."""
    generators = [vars(stage).get("generator") for stage in _stages(stream._ex_iterable)]
    return [each.bit_generator.state for each in generators if isinstance(each, numpy.random.Generator)]


def node_split(stream: Any) -> tuple[int, int]:
    """Returns the rank and the world size that `split_dataset_by_node` was given, or (0, 1)."""
    split = stream._distributed
    return (split.rank, split.world_size) if split else (0, 1)


def copy_stream(stream: Any) -> Any:
    """Returns a stream of the same data with a position of its own. The position lies in the stages."""
    copied = object.__new__(type(stream))
    vars(copied).update(vars(stream), _ex_iterable=_copy_stages(stream._ex_iterable))
    return copied


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    if "ex_iterable" in vars(stage):
        yield from _stages(stage.ex_iterable)
    for below in vars(stage).get("ex_iterables", ()):
        yield from _stages(below)


def _copy_stages(stage: Any) -> Any:
    copied = copy.copy(stage)
    if "ex_iterable" in vars(stage):
        copied.ex_iterable = _copy_stages(stage.ex_iterable)
    if "ex_iterables" in vars(stage):
        copied.ex_iterables = [_copy_stages(below) for below in stage.ex_iterables]
    return copied


def check() -> None:
    """Checks nothing unless the script has imported `datasets`, which takes seconds."""
    datasets = sys.modules.get("datasets")
    if datasets is None:
        return
    internals = sys.modules[_MODULE]
    rows = internals.ExamplesIterable(lambda: iter([(0, {"n": 0})]), {})
    plain = datasets.IterableDataset(
        rows, info=datasets.DatasetInfo(features=datasets.Features(n=datasets.Value("int8")))
    )
    joined = datasets.concatenate_datasets([plain.shuffle(seed=0), plain]).take(1)
    require(is_stream(joined), "a stream is a datasets.IterableDataset")
    require(has_shuffle_buffer(joined) and not has_shuffle_buffer(plain), "a shuffle is found among a stream's stages")
    require(generator_states(joined) and not generator_states(plain), "a shuffle keeps its seed in `generator`")
    require(node_split(plain) == (0, 1), "a stream that is not split says so")
    require(node_split(internals._split_by_node_iterable_dataset(plain, 1, 2)) == (1, 2), "a stream records its split")
