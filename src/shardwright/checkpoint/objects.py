"""Sorts the objects of a `save` or `load` call by kind, and checks that all ranks made the same call."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwright.data import PreparedLoader
from shardwright.distributed.control import ControlChannel
from shardwright.errors import ShardwrightError
from shardwright.step.ema import EMA
from shardwright.step.scheduler import is_scheduler

STATEFUL_KINDS = ("scheduler", "loader", "other object")  # stored through their own `state_dict()`
KINDS = ("model", "optimizer", "EMA", *STATEFUL_KINDS)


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


def require_same_call(call: str, facts: dict[str, str], kinds: dict[str, list[Any]], control: ControlChannel) -> None:
    counts = {f"the number of {kind}s": str(len(things)) for kind, things in kinds.items()}
    if difference := control.first_difference(call, facts | counts):
        rank, name, first, other = difference
        raise ShardwrightError(
            f"in {call}, {name} is {first} on rank 0 and {other} on rank {rank}.",
            "Every rank must make the same call, with one path that all can reach.",
        )
