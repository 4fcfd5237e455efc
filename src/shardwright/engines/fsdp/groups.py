"""What we add to FSDP's parameter groups: hooks on unsharded parameters, and the same reduction on every rank.

There is one group for the root and one for each block. `_compat/fsdp.py` defines the terms.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright._compat import fsdp, fsdp_control
from shardwright._compat.dtensor import dtensor_like, shard_of
from shardwright._compat.subclasses import subclasses_disabled
from shardwright.engines.base import Engine, ParamInfo, param_info_of, register_alias
from shardwright.engines.fsdp import former
from shardwright.engines.fsdp.deferral import Deferral
from shardwright.engines.fsdp.kept import Kept
from shardwright.engines.fsdp.turns import Turns


class Member(NamedTuple):
    """A parameter of a group."""

    info: ParamInfo
    managed: fsdp.Parameter


class Group:
    """One parameter group of a prepared model."""

    def __init__(
        self, engine: Engine, managed: fsdp.ParameterGroup, is_root: bool, reshard: dict[str, str], deferral: Deferral
    ) -> None:
        self.engine, self.managed, self.is_root = engine, managed, is_root
        self.members = [Member(info=_info_of(param), managed=param) for param in managed.params]
        self.unsharded: dict[ParamInfo, nn.Parameter] = {}  # empty until the first all-gather
        self.views: dict[ParamInfo, nn.Parameter] = {}  # what modules hold in place of a 4-bit weight's bytes
        self.on_first_gather: Callable[[], None] | None = None
        self.turns: Turns | None = None  # where ranks may skip blocks
        self.is_freed = False  # and `unsharded` are marked so
        until = reshard[self.members[0].info.block]
        self.kept: Kept | None = None
        if until == "step" or (until == "backward" and not is_root):  # FSDP keeps the root until its backward anyway
            self.kept = Kept(managed, dict(self.members), until)
        self.deferral = deferral if until == "step" else None
        if self.deferral:
            deferral.groups.append(self)
        self.is_joining = False  # an all-gather that other ranks have asked for
        managed.wrap_wait_for_unshard(self._wait_for_unshard)
        managed.wrap_reshard(self._reshard)
        managed.wrap_post_backward(self._post_backward)

    def _wait_for_unshard(self, wait: Callable[[], None]) -> None:
        if self.kept:
            wait = partial(self._gather_missing, self.kept, wait)
        if torch.is_inference_mode_enabled():  # the unsharded parameters are kept, and must serve training too
            with torch.inference_mode(False), torch.no_grad():
                wait()
        else:
            wait()
        if not self.unsharded and self.managed.is_unsharded():
            self._adopt_unsharded()
        elif self.is_freed and self.managed.is_unsharded():
            self.is_freed = False
            for param in self.unsharded.values():
                former.unmark(param)

    def _gather_missing(self, kept: Kept, wait: Callable[[], None]) -> None:
        if self.managed.is_unsharded():
            return
        if self.turns and not self.is_joining:
            self.turns.before_gather(self, communicates=not kept.is_complete())
        with subclasses_disabled():
            kept.gather(wait)

    def _reshard(self, reshard: Callable[[], None]) -> None:
        was_unsharded = self.managed.is_unsharded()
        reshard()
        if self.kept:
            self.kept.after_reshard(was_unsharded)
        if self.unsharded and not self.is_freed:
            self.is_freed = True
            for param in self.unsharded.values():
                former.mark_freed(param)

    def _adopt_unsharded(self) -> None:
        for info, managed in self.members:
            unsharded = self.unsharded[info] = managed.unsharded()
            # The root's stay in the model from a forward pass to its backward.
            register_alias(unsharded, info)
            self.engine.contents.stand_ins[id(unsharded)] = id(managed.sharded)
            if info.trains:
                self.engine.gradient_state.attach(info, unsharded)
        if self.on_first_gather:
            self.on_first_gather()

    def _post_backward(self, reduce: Callable[[], None]) -> None:
        if self.deferral and self.deferral.is_on:
            self.deferral.take_gradients(self.unsharded)
        elif self.turns is not None:
            if self.has_gradients():
                self.turns.before_reduction(self)
                self._complete_gradients()
        elif (self.managed.is_in_backward() and self.engine.gradient_state.running) or self.has_gradients():
            self._complete_gradients()
        with subclasses_disabled():  # FSDP's own uses of the parameters need none of what a script's do
            if self.deferral and self.deferral.placeholders and self.deferral.owed.isdisjoint(self.unsharded):
                self.deferral.reduce_into_placeholders(self.unsharded, reduce)
            else:
                reduce()

    def _complete_gradients(self) -> None:
        """Fills in zeros for unused parameters and widens 16-bit gradients, so that all ranks reduce alike."""
        for info, managed in self.members:
            unsharded = self.unsharded[info]
            if self.deferral and info in self.deferral.owed:
                self._hand_over_sum(self.deferral, info, managed)
            elif unsharded.grad is None:
                if self._requires_grad(info):
                    managed.reduce_instead(self._zeros(info))
            elif unsharded.dtype != info.dtype:
                managed.reduce_instead(unsharded.grad.to(info.dtype))
                unsharded.grad = None

    def _hand_over_sum(self, deferral: Deferral, info: ParamInfo, managed: fsdp.Parameter) -> None:
        """FSDP adds the running pass's gradient to it."""
        earlier = deferral.take(info)
        managed.reduce_instead(self._zeros(info) if earlier is None else earlier)

    def _zeros(self, info: ParamInfo) -> torch.Tensor:
        with subclasses_disabled():
            unsharded = self.unsharded[info]
            is_split = isinstance(unsharded, DTensor)
            shape = shard_of(unsharded).shape if is_split else info.shape
            zeros = torch.zeros(shape, dtype=info.dtype, device=self.managed.device)
            return dtensor_like(unsharded, zeros) if is_split else zeros

    def _requires_grad(self, info: ParamInfo) -> bool:
        """A rank that skips a kept group does not unshard it, which is when FSDP copies the flag."""
        is_current = self.kept is None or self.managed.is_unsharded()
        return (self.unsharded[info] if is_current else info.tensor).requires_grad

    def trained_now(self) -> list[ParamInfo]:
        """Returns the parameters that a backward pass may have given a gradient."""
        with subclasses_disabled():
            return [info for info in self.unsharded if info.tensor.requires_grad]

    def reduce_owed(self) -> None:
        """Reduces what was put off, at once. All ranks call it."""
        assert self.deferral is not None
        if owed := [member for member in self.members if member.info in self.deferral.owed]:
            for info, managed in owed:
                self._hand_over_sum(self.deferral, info, managed)
            fsdp_control.reduce_and_wait(self.managed)

    def forget_gathered(self, infos: Iterable[ParamInfo]) -> None:
        """Has these weights gathered anew, since their shards have changed."""
        if self.managed.is_unsharded():
            self.managed.reshard()
        if self.kept:
            self.kept.drop(infos)

    def take_turns(self, turns: Turns) -> None:
        """From now on, each of the group's collectives waits until all ranks have chosen it."""
        self.turns = turns
        if self.kept is None:
            self.managed.before_all_gather(partial(turns.before_gather, self))

    def join_gather(self) -> None:
        """Sends this rank's shards to the ranks that need the group."""
        if self.kept is None:
            fsdp_control.join_all_gather(self.managed)
            return
        was_unsharded, self.is_joining = self.managed.is_unsharded(), True
        try:
            if not self.kept.until_step:  # each rank frees it after its own backward, so this one may still have it
                self.forget_gathered(self.unsharded)
            self.managed.wait_for_unshard()
        finally:
            self.is_joining = False
        if not was_unsharded:
            self.managed.reshard()

    def join_reduction(self) -> None:
        """Takes part in other ranks' reduction of the group, with the gradients that this one has so far."""
        self._complete_gradients()
        if self.deferral:
            self.deferral.materialize(self.unsharded)
        with fsdp_control.out_of_turn(self.managed) as reduce:
            reduce()

    def has_gradients(self) -> bool:
        """Returns whether any gradient waits to be reduced."""
        deferral = self.deferral
        is_due = deferral and not deferral.is_on and self.engine.gradient_state.running
        if deferral and is_due and not deferral.owed.isdisjoint(self.unsharded):
            return True
        with subclasses_disabled():
            return any(unsharded.grad is not None for unsharded in self.unsharded.values())

    def drop_gradients(self) -> None:
        """Drops the gradients of the running pass that wait to be reduced."""
        for member in self.members:
            member.managed.reduce_instead(None)
        for unsharded in self.unsharded.values():
            unsharded.grad = None


def _info_of(param: fsdp.Parameter) -> ParamInfo:
    info = param_info_of(param.sharded)
    assert info is not None, "FSDP manages only parameters that the engine has given it"
    return info
