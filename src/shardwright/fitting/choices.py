"""Settles the options that are "auto": the fastest way whose peak leaves room to spare."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from shardwright.errors import ShardwrightError
from shardwright.fitting.predictor import MARGIN, Predictor, Way
from shardwright.log import size_text
from shardwright.planning.capabilities import Capabilities


def choose(predictor: Predictor, plain: Way, engines: Sequence[Capabilities]) -> tuple[Way, str]:
    """Returns the way, and why it has its engine if there were several. Sharding costs less time than recomputing."""
    ways = [replace(plain, capabilities=capabilities) for capabilities in engines]
    way = next((each for each in ways if predictor.shortfall(each) <= 0), None)
    way = way or min(ways, key=lambda each: predictor.memory(each).needed)
    reason = ""
    if len(ways) > 1 and predictor.room is not None:
        first, room = size_text(predictor.memory(ways[0]).needed), size_text(predictor.room)
        if predictor.shortfall(ways[0]) <= 0:
            reason = f"a peak of {first} leaves room to spare in the device's {room}"
        else:
            reason = f"{engines[0].label} would peak at {first} of the device's {room}"
            reason += ", and sharding would not lower that" if way is ways[0] else ""
    if predictor.options.activation_checkpointing == "auto":
        way = with_fewest_recomputed(predictor, way)
    return with_room_spent(predictor, way), reason


def with_fewest_recomputed(predictor: Predictor, way: Way) -> Way:
    """Recomputes the blocks that keep the most, and of equal ones the first, whose backward comes when most is freed.

    A block saves no more than it keeps, so each round adds only blocks that are surely needed.
    """
    blocks = predictor.model.blocks
    kept = predictor.timeline(way).kept_by(blocks)
    waiting = sorted((fqn for fqn in blocks if kept[fqn] > 0), key=lambda fqn: -kept[fqn])
    chosen: set[str] = set()
    best, missing = way, predictor.shortfall(way)
    at_least = 1
    while missing > 0 and waiting:
        saved = added = 0
        while waiting and (saved < missing or added < at_least):
            saved, added = saved + kept[waiting[0]], added + 1
            chosen.add(waiting.pop(0))
        way = replace(way, recomputed=tuple(fqn for fqn in blocks if fqn in chosen))
        before, missing = missing, predictor.shortfall(way)
        if missing < predictor.shortfall(best):
            best = way
        if missing >= before:  # the peak lies elsewhere, so the search need not go on block by block
            at_least *= 4
    return best


def with_room_spent(predictor: Predictor, way: Way) -> Way:
    """Keeps weights gathered for as many blocks as fit, from the last, whose backward comes first."""
    model, capabilities = predictor.model, way.capabilities
    if predictor.options.reshard != "auto" or not capabilities.gathers_by_block or predictor.room is None:
        return way
    if predictor.shortfall(way) > 0 or predictor.example.untraced:
        return way
    # Otherwise a weight changes after each backward pass, and keeping it longer saves nothing.
    if way.accumulate > 1 or any(not info.trains for info in predictor.groups[capabilities]):
        way = _keep(predictor, way, model.blocks[::-1], "step")
        way = _keep(predictor, way, [""], "step")
    return _keep(predictor, way, [fqn for fqn in model.blocks[::-1] if way.reshard[fqn] == "forward"], "backward")


def _keep(predictor: Predictor, way: Way, groups: Sequence[str], until: str) -> Way:
    def keeping(count: int) -> Way:
        return replace(way, reshard={**way.reshard, **dict.fromkeys(groups[:count], until)})

    if predictor.shortfall(keeping(len(groups))) <= 0:
        return keeping(len(groups))
    return keeping(bisect_left(range(1, len(groups)), True, key=lambda count: predictor.shortfall(keeping(count)) > 0))


def largest_batch(predictor: Predictor, way: Way, size: int) -> int | None:
    """Returns the largest batch size with room to spare, given the example's. Each load grows in step with it."""
    factor = 8 if way.context == 1 else 2  # a long sequence has many chunks of logits to trace
    larger = replace(way, batch_size=factor * size)
    try:
        small, large = predictor.timeline(way), predictor.timeline(larger)
    except ShardwrightError:  # not all of the example grows with its first dimension
        return None
    if predictor.room is None or not small.runs_like(large):
        return None
    memory = predictor.memory(way)
    room = predictor.room - (memory.weights + memory.optimizer) * MARGIN
    growths = []
    for before, after in zip(predictor.loads(way), predictor.loads(larger), strict=True):
        need, larger_need = before.total * MARGIN + small.outputs, after.total * MARGIN + large.outputs
        if larger_need > need:
            growths.append((room - need) / (larger_need - need))
        elif need > room:
            return 0
    if not growths:
        return None
    found = int(size + (factor - 1) * size * min(growths))
    return found if found > 0 and predictor.step_needs(way) * MARGIN <= predictor.room else 0
