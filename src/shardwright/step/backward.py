"""The backward pass that is running: when it starts, when it ends, and whether it raised.

Passes are followed by their gradients, so it does not matter how the forward was called. Reentrant checkpointing
runs inner passes, which count as part of the outer one.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch

from shardwright._compat.autograd import in_backward, queue_callback
from shardwright.distributed.progress import BACKWARD, tracker


@dataclass(frozen=True)
class LossScaling:
    """What `sw.backward` multiplied the loss by."""

    scale: float = 1.0  # fp16's
    loss_weight: float | torch.Tensor | None = None
    weightless: bool | torch.Tensor = False  # the weight is 0; a tensor where reading it would wait for the device


class Member(Protocol):
    """A model that a backward pass has reached."""

    takes_turns: bool  # its ranks may be at different collectives until they have all called `reduce`

    def align(self) -> None:
        """Brings the ranks of a member that `takes_turns` together."""

    def reduce(self) -> None:
        """The last gradient has arrived."""

    def reduced(self) -> None:
        """The engines' own callbacks have run too."""

    def ended(self, finished: "BackwardPass") -> None:
        """Every member has been reduced."""

    def left(self) -> None:
        """The pass is over for every member."""

    def spoil(self, failed: "BackwardPass") -> None:
        """A hook of the script's raised after the engines had finished."""

    def abandon(self, failed: "BackwardPass") -> None:
        """The pass raised."""


@dataclass(eq=False)
class BackwardPass:
    """One call of `backward()`, with the inner ones that reentrant checkpointing makes."""

    scaling: LossScaling | None  # None for a plain `loss.backward()`
    callback: "weakref.ref[Callable[[], None]]"  # autograd drops it when the pass raises
    members: list[Member] = field(default_factory=list)
    stepped: bool = False  # an optimizer that it reached has called `step()` since
    roll_called: bool = False  # the ranks know whether all of them have new gradient hooks


running: BackwardPass | None = None
_scaling: LossScaling | None = None


def join(member: Member) -> BackwardPass:
    """Adds a model to the running pass. It is called from an autograd hook."""
    global running
    if running is None:

        def after_the_last_node() -> None:
            queue_callback(_reduce)  # behind the callbacks that engines have queued meanwhile

        running = BackwardPass(_scaling, weakref.ref(after_the_last_node))
        queue_callback(after_the_last_node)
    if member not in running.members:
        running.members.append(member)
    return running


def _reduce() -> None:
    assert running is not None
    if len(running.members) > 1:
        running.members.sort(key=lambda member: not member.takes_turns)
    for member in running.members:
        member.reduce()
    queue_callback(_end)


def _end() -> None:
    global running
    finished, running = running, None
    assert finished is not None
    members, finished.members = finished.members, []
    try:
        for member in members:
            member.reduced()
    except BaseException:
        tracker.leave(BACKWARD, finished=False)
        for member in members:
            member.spoil(finished)
        raise
    for member in members:
        member.ended(finished)
    tracker.leave(BACKWARD)
    for member in members:
        member.left()


def has_failed() -> bool:
    """Whether a pass has raised, and `recover` has not been called since."""
    return running is not None and running.callback() is None


def recover() -> None:
    """Makes the engines usable again after a backward pass that raised."""
    global running
    if running is not None and (has_failed() or not in_backward()):
        failed, running = running, None
        tracker.leave(BACKWARD, finished=False)
        members, failed.members = failed.members, []
        for member in members:
            member.abandon(failed)


def scaling() -> LossScaling | None:
    """Returns what `sw.backward` has multiplied the loss by, also before the pass has reached a model."""
    return _scaling


def is_scaled() -> bool:
    """Whether `sw.backward` is running on a loss that it has multiplied."""
    return _scaling is not None and (_scaling.scale != 1 or _scaling.loss_weight is not None)


@contextmanager
def scaled(scaling: LossScaling) -> Iterator[None]:
    """Tells the pass that runs inside the block what its loss was multiplied by."""
    global _scaling
    _scaling = scaling
    try:
        yield
    finally:
        _scaling = None
