"""Lets ranks run different blocks, with `find_unused`: a rank takes part in the collectives of blocks that it skips.

Before each all-gather and each reduction, the ranks exchange their *wishes*, one number each. All then run the
collective of the greatest wish, and those who wished for another ask again. A rank that needs nothing more waits at a
*meeting*, and serves the others meanwhile. Any order of choices is correct, since a reduction only adds what each rank
has so far. The order of the wishes keeps the ranks together, so that few collectives run twice.

All models take their turns in one sequence, since one backward pass may go through several.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright._compat.module_calls import CALL
from shardwright.distributed.control import ControlChannel
from shardwright.errors import ShardwrightError
from shardwright.transforms.batch_norm import SyncBatchNorm

# A wish is its kind, then its urgency, then its group's or meeting's number. Gradients are reduced only once no rank is
# in a forward pass, and after the prefetches, so that the ranks reach a block's reduction together.
_MEET, _REDUCE, _GATHER_FOR_BACKWARD, _END_FORWARD, _GATHER = range(5)
_FIELD = 1 << 28

_MEETINGS = BEGIN_BACKWARD, END_BACKWARD, _BATCH_NORM = (
    "the first gradient of a backward pass",
    "the end of a backward pass",
    "a synchronized batch norm",
)
_PLACE = "FSDP's choice of the next block"
_HINT = (
    "With find_unused=True ranks may skip blocks, but each must run the model and its backward pass. If the model "
    "communicates by itself after a block that some ranks skip, leave that block out of blocks=."
)


class Served(Protocol):
    """A parameter group."""

    def join_gather(self) -> None: ...

    def join_reduction(self) -> None: ...


_groups: "weakref.WeakValueDictionary[int, Served]" = weakref.WeakValueDictionary()
_next_number = 0


class Turns:
    """One model's part in the sequence."""

    def __init__(self, control: ControlChannel, groups: Sequence[Served]) -> None:
        global _next_number
        _, first = control.barrier("prepare()", _next_number)
        _next_number = first + len(groups)
        self.control = control
        self.numbers = {group: first + index for index, group in enumerate(groups)}
        _groups.update({number: group for group, number in self.numbers.items()})
        # How many groups a forward pass gathers from this one on: by the model's order, until it has been seen.
        self.remaining = {group: len(groups) - index for index, group in enumerate(groups)}
        self.seen: set[Served] = set()
        self.gathered: list[Served] = []  # in the running forward pass
        self.method = CALL  # the model's that is running, or ran last

    def guard_collectives(self, model: nn.Module) -> None:
        """Brings the ranks together before collectives that are not FSDP's, where one could not serve another."""
        for module in model.modules():
            if isinstance(module, (nn.SyncBatchNorm, SyncBatchNorm)):
                module.register_forward_pre_hook(self._before_batch_norm)
                module.register_forward_hook(self._after_batch_norm)
            if hasattr(type(module), "generate"):  # between two tokens, the ranks ask each other who has finished
                module.register_forward_hook(self._after_token)

    def before_gather(self, group: Served, communicates: bool = True) -> None:
        """A group that has been kept needs no collective, but counts as used."""
        if in_backward():
            wish = _wish(_GATHER_FOR_BACKWARD, _FIELD - self.remaining[group], self.numbers[group])
        else:
            self.gathered.append(group)
            wish = _wish(_GATHER, self.remaining[group], self.numbers[group])
        if communicates:
            self._wait_for(wish)

    def before_reduction(self, group: Served) -> None:
        self._wait_for(_wish(_REDUCE, _FIELD - self.remaining[group], self.numbers[group]))

    @torch.compiler.disable
    def end_call(self) -> None:
        """Ends a call of the model. One rank alone may call a method that gathers nothing."""
        if self.gathered or self.method in (CALL, "forward", "generate"):
            self.end_forward()

    @torch.compiler.disable
    def end_forward(self) -> None:
        """Serves the ranks that are still in their forward pass."""
        if not in_backward():
            self._learn_order()
            self._wait_for(_wish(_END_FORWARD))

    def meet(self, place: str) -> None:
        """Serves the other ranks until all are here."""
        self._learn_order()
        self._wait_for(_wish(_MEET, number=_MEETINGS.index(place)))

    def _learn_order(self) -> None:
        for index, group in enumerate(self.gathered):
            known = self.remaining[group] if group in self.seen else 0
            self.remaining[group] = max(known, len(self.gathered) - index)
            self.seen.add(group)
        self.gathered = []

    def _wait_for(self, wish: int) -> None:
        """Serves other wishes until this one is chosen."""
        while True:
            least, chosen = self.control.barrier(_PLACE, wish, hint=_HINT)
            kind, number = _meaning(chosen)
            if kind == _MEET and least != chosen:
                one, other = _MEETINGS[least], _MEETINGS[number]
                raise ShardwrightError(f"some ranks are at {one}, and others at {other}.", _HINT)
            if (kind, number) == _meaning(wish):
                return
            if kind != _END_FORWARD:
                with torch.no_grad():
                    if kind == _REDUCE:
                        _groups[number].join_reduction()
                    else:
                        _groups[number].join_gather()

    @torch.compiler.disable
    def _before_batch_norm(self, module: nn.Module, _args: Any) -> None:
        if module.training:
            self._wait_for(_wish(_MEET, number=_MEETINGS.index(_BATCH_NORM)))

    @torch.compiler.disable
    def _after_batch_norm(self, module: nn.Module, _args: Any, output: torch.Tensor) -> None:
        if module.training and output.requires_grad:
            output.register_hook(partial(self._before_batch_norm, module))

    def _after_token(self, *_: Any) -> None:
        if self.method == "generate" and self.gathered:
            self.end_forward()


def _wish(kind: int, urgency: int = 0, number: int = 0) -> int:
    return (kind * _FIELD + urgency) * _FIELD + number


def _meaning(wish: int) -> tuple[int, int]:
    """Returns the kind and the number. An all-gather is the same in either pass."""
    kind = wish // _FIELD**2
    return _GATHER if kind == _GATHER_FOR_BACKWARD else kind, wish % _FIELD
