"""Checks that all ranks start an engine's collectives in one order.

An all-gather or a reduce-scatter does not say which parameters it is for, so ranks that skip different modules would
silently mix up their tensors.
"""

from collections.abc import Callable

from shardwright.distributed.control import ControlChannel
from shardwright.distributed.progress import tracker

_HINT = (
    "Some ranks use a module or parameter that others skip. Pass find_unused=True, which all engines but ZeRO-3 take."
)


class CollectiveOrder:
    """A *turn* is a step from one visited place to the next. The ranks hold a barrier at each new one.

    So a steady step exchanges nothing. A rank that takes a known turn instead does not come to the barrier, which its
    count of turns shows to the others.
    """

    def __init__(self, control: ControlChannel) -> None:
        self.control = control
        self.known: set[tuple[int | None, int]] = set()
        self.last: int | None = None

    def restart(self) -> None:
        self.last = None

    def visit(self, token: int, describe: Callable[[], str]) -> None:
        turn, self.last = (self.last, token), token
        if turn not in self.known:
            self.control.barrier(describe(), hint=_HINT)
            self.known.add(turn)
        tracker.take_turn()
