"""Checks that all ranks start an engine's collectives in one order.

An all-gather or a reduce-scatter does not say which parameters it is for, so ranks that skip different modules would
silently mix up their tensors.
"""

from collections.abc import Callable, Hashable

import torch
from torch import nn

from shardwright.distributed.control import ControlChannel
from shardwright.distributed.progress import tracker

_HINT = (
    "Some ranks use a module or parameter that others skip. Pass find_unused=True, which all engines but ZeRO-3 take."
)
_MOST_VISITS = 16  # to one place in one pass, beyond which they are not told apart


class CollectiveOrder:
    """A *turn* is a step from one visited place to the next. The ranks hold a barrier at each new one, and at a *fork*,
    from which more than one is known.

    So a step that always goes one way exchanges nothing. A rank that takes the one known turn while another takes a new
    one does not come to the barrier, which its count of turns shows to the others.
    """

    def __init__(self, control: ControlChannel) -> None:
        self.control = control
        self.known: dict[Hashable, set[int]] = {}  # the places to which turns have led, by where they began
        self.restart()

    def restart(self, kind: Hashable = None) -> None:
        """Begins a pass. Passes of different kinds, such as two methods', may go different ways without a fork."""
        self.kind = kind
        self.last: int | None = None
        self.visits: dict[int | None, int] = {}

    def visit(self, token: int, describe: Callable[[], str]) -> None:
        ways = self.known.setdefault((self.kind, self.last, self.visits.get(self.last)), set())
        self.last, self.visits[token] = token, min(self.visits.get(token, 0) + 1, _MOST_VISITS)
        if token not in ways or len(ways) > 1:
            self.control.barrier(describe(), hint=_HINT)
            ways.add(token)
        tracker.take_turn()


def pass_kind(method: str, model: nn.Module) -> Hashable:
    return method, model.training, torch.is_grad_enabled()
