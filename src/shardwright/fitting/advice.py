"""Refuses a step that will not fit, with the smallest change that would."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations
from typing import NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.fitting.examples import batch_size_of
from shardwright.fitting.predictor import Predictor, Way
from shardwright.log import size_text
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.report import capacity_text, peak_parts
from shardwright.transforms.chunked_loss import has_head

_RANKS = (*range(1, 9), *range(16, 4097, 8))
_CONTEXT_SIZES = (2, 3, 4, 8, 16, 32)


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
            subjects = {change.subject for change in chosen}
            # A sequence is split only if it does not fit by itself.
            skips_batch = "batch" not in subjects and any(change.subject == "batch" for change in changes)
            if len(subjects) < count or ("context" in subjects and skips_batch):
                continue
            changed = reduce(lambda way, change: change.apply(way), chosen, way)
            if _fits(predictor, changed) and ("context" not in subjects or predictor.can_split_sequence):
                words = [_smaller_batch(predictor, way, changed) if c.subject == "batch" else c.words for c in chosen]
                return f"It would fit with {' and '.join(words)}.{_on_sharing(changed.context, way.context)}"
    return _with_more_ranks(
        predictor, way, [change for change in changes if change.subject not in ("offload", "engine", "context")]
    )


def _on_sharing(context: int, before: int) -> str:
    if context == before:
        return ""
    return f" Then {context} ranks share each sequence, so fewer are read in a step unless accumulate is raised."


def _with_more_ranks(predictor: Predictor, way: Way, changes: list[_Change]) -> str:
    """Splits the sequence further only if no number of ranks is enough without that."""
    changes = [change for change in changes if _saves_memory(predictor, way, change.apply(way))]
    if sharding := predictor.chooser.fully_sharding():
        least = reduce(lambda way, change: change.apply(way), changes, replace(way, capabilities=sharding))
        larger = [size for size in _CONTEXT_SIZES if size > way.context and _may_split(predictor)]
        for context in (way.context, *larger):
            ranks = _fewest_ranks(predictor, replace(least, context=context))
            if ranks and (context == way.context or predictor.can_split_sequence):
                words = [f"{sharding.spelled} on {ranks} ranks", *(change.words for change in changes)]
                if context != way.context:
                    words.append(f"context_parallel={context}")
                if predictor.options.shard_size:
                    words.append("no shard_size")
                return f"It would fit with {' and '.join(words)}.{_on_sharing(context, way.context)}"
    return "No option makes it fit. Use smaller samples, train fewer weights, or use precision='bf16-true'."


def _fewest_ranks(predictor: Predictor, way: Way) -> int | None:
    group = way.context * predictor.options.tensor_parallel
    counts = [count for count in _RANKS if count > predictor.chooser.world.size and count % group == 0]
    index = bisect_left(counts, True, key=lambda count: _fits(predictor, replace(way, ranks=count)))
    return counts[index] if index < len(counts) else None


def _may_split(predictor: Predictor) -> bool:
    sharding = predictor.chooser.fully_sharding()
    return bool(predictor.model.blocks and sharding and "context_parallel" in sharding.supported_options)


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
    if sharding and _may_split(predictor):
        sharing = chooser.world.size // options.tensor_parallel
        for context in (each for each in _CONTEXT_SIZES if each > way.context and sharing % each == 0):
            words = f"context_parallel={context}" + ("" if sharding == way.capabilities else f" on {sharding.spelled}")
            yield _Change("context", words, partial(_with_context, sharding, context))
    if sharding and (chooser.world.device.type != "cpu" or predictor.tracer.like_a_gpu):
        for offload in ("optimizer", "all")[(None, "optimizer", "all").index(way.offload) :]:
            if chooser.can_offload(sharding, offload):
                words = f"offload={offload!r}" + ("" if sharding == way.capabilities else f" on {sharding.spelled}")
                yield _Change("offload", words, lambda w, to=offload: replace(w, capabilities=sharding, offload=to))  # type: ignore[misc]


def _with_context(sharding: Capabilities, context: int, way: Way) -> Way:
    """It counts on the accumulation that keeps the global batch, which holds gradients for longer."""
    return replace(way, capabilities=sharding, context=context, accumulate=way.accumulate * context // way.context)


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
