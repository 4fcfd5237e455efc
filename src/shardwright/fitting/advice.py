"""Refuses a step that will not fit, with the smallest change that would."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.fitting.examples import batch_size_of
from shardwright.fitting.predictor import Predictor, Way
from shardwright.log import size_text
from shardwright.planning.report import capacity_text, peak_parts
from shardwright.transforms.chunked_loss import has_head

_RANKS = (*range(1, 9), *range(16, 4097, 8))


class _Change(NamedTuple):
    subject: str  # two changes of one subject exclude each other
    words: str
    apply: Callable[[Way], Way]


def refusal(predictor: Predictor, way: Way, fix: str) -> ShardwrightError:
    memory, world = predictor.memory(way), predictor.chooser.world
    capacity = capacity_text(world.memory or 0, predictor.taken)
    return ShardwrightError(
        f"a step on example= does not fit: {way.capabilities.label} on {world.size} × {world.device.type} would peak "
        f"at {size_text(memory.needed)} a rank, and the device has {capacity}.",
        f"That is in {peak_parts(memory)}.",
        fix,
    )


def advice(predictor: Predictor, way: Way) -> str:
    """Names the fewest changes that leave room to spare, and of those the ones that cost the least time."""
    changes = list(_changes(predictor, way))
    for count in range(1, len(changes) + 1):
        for chosen in combinations(changes, count):
            if len({change.subject for change in chosen}) < count:
                continue
            changed = reduce(lambda way, change: change.apply(way), chosen, way)
            if _fits(predictor, changed):
                words = [_smaller_batch(predictor, way, changed) if c.subject == "batch" else c.words for c in chosen]
                return f"It would fit with {' and '.join(words)}."
    return _with_more_ranks(
        predictor, way, [change for change in changes if change.subject not in ("offload", "engine")]
    )


def _with_more_ranks(predictor: Predictor, way: Way, changes: list[_Change]) -> str:
    changes = [change for change in changes if _saves_memory(predictor, way, change.apply(way))]
    counts = [count for count in _RANKS if count > predictor.chooser.world.size]
    if sharding := predictor.chooser.fully_sharding():
        least = reduce(lambda way, change: change.apply(way), changes, replace(way, capabilities=sharding))
        index = bisect_left(counts, True, key=lambda count: _fits(predictor, replace(least, ranks=count)))
        if index < len(counts):
            words = [f"{sharding.spelled} on {counts[index]} ranks", *(change.words for change in changes)]
            return f"It would fit with {' and '.join(words)}."
    return "No option makes it fit. Use smaller samples, train fewer weights, or use precision='bf16-true'."


def _fits(predictor: Predictor, way: Way) -> bool:
    with suppress(ShardwrightError):  # the model may not run in that way at all
        return predictor.shortfall(way) <= 0
    return False


def _changes(predictor: Predictor, way: Way) -> Iterator[_Change]:
    """Yields those that keep the numbers, from the one that slows a step the least."""
    options, model, chooser = predictor.options, predictor.model, predictor.chooser
    if options.reshard in ("backward", "step"):
        yield _Change("reshard", "reshard='auto'", lambda w: replace(w, reshard=dict.fromkeys(w.reshard, "forward")))
    if not way.chunked_loss and has_head(model):
        yield _Change("loss", "chunked_loss=True", lambda w: replace(w, chunked_loss=True))
    sharding = chooser.fully_sharding()
    if sharding and sharding != way.capabilities and chooser.world.size > 1:
        yield _Change("engine", sharding.spelled, lambda w: replace(w, capabilities=sharding))
    if not options.activation_checkpointing and model.blocks:
        yield _Change("recompute", "activation_checkpointing='auto'", lambda w: replace(w, recomputed=model.blocks))
    size = batch_size_of(predictor.example.batch) or 1
    if size > 1:
        words = predictor.example.smaller_batch.format(size=1, accumulate=way.accumulate * size)
        yield _Change("batch", words, lambda w: replace(w, batch_size=1, accumulate=w.accumulate * size))
    if sharding and (chooser.world.device.type != "cpu" or predictor.tracer.like_a_gpu):
        for offload in ("optimizer", "all")[(None, "optimizer", "all").index(way.offload) :]:
            if chooser.can_offload(sharding, offload):
                words = f"offload={offload!r}" + ("" if sharding == way.capabilities else f" on {sharding.spelled}")
                yield _Change("offload", words, lambda w, to=offload: replace(w, capabilities=sharding, offload=to))  # type: ignore[misc]


def _saves_memory(predictor: Predictor, way: Way, changed: Way) -> bool:
    with suppress(ShardwrightError):
        return (
            predictor.memory(changed).activations < predictor.memory(way).activations or changed.reshard != way.reshard
        )
    return False


def _smaller_batch(predictor: Predictor, way: Way, fitting: Way) -> str:
    """Spells the largest micro-batch that fits and gives the same global batch."""
    size = batch_size_of(predictor.example.batch) or 1
    parts = [count for count in range(2, size + 1) if size % count == 0]

    def fits_in(count: int) -> bool:
        return _fits(predictor, replace(fitting, batch_size=size // count, accumulate=way.accumulate * count))

    count = parts[bisect_left(parts[:-1], True, key=fits_in)]
    return predictor.example.smaller_batch.format(size=size // count, accumulate=way.accumulate * count)
