"""What we add to FSDP's parameter groups: hooks on unsharded parameters, and the same reduction on every rank.

There is one group for the root and one for each block. `_compat/fsdp.py` defines the terms.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from shardwright._compat import fsdp, fsdp_control
from shardwright.engines.base import Engine, ParamInfo, param_info_of, register_alias
from shardwright.engines.fsdp import former
from shardwright.engines.fsdp.turns import Turns


class Member(NamedTuple):
    """A parameter of a group."""

    info: ParamInfo
    managed: fsdp.Parameter


class Group:
    """One parameter group of a prepared model."""

    def __init__(self, engine: Engine, managed: fsdp.ParameterGroup, is_root: bool) -> None:
        self.engine, self.managed, self.is_root = engine, managed, is_root
        self.members = [Member(info=_info_of(param), managed=param) for param in managed.params]
        self.unsharded: dict[ParamInfo, nn.Parameter] = {}  # empty until the first all-gather
        self.views: dict[ParamInfo, nn.Parameter] = {}  # what modules hold in place of a 4-bit weight's bytes
        self.on_first_gather: Callable[[], None] | None = None
        self.turns: Turns | None = None  # where ranks may skip blocks
        self.is_freed = False  # and `unsharded` are marked so
        managed.wrap_wait_for_unshard(self._wait_for_unshard)
        managed.wrap_reshard(self._reshard)
        managed.wrap_post_backward(self._post_backward)

    def _wait_for_unshard(self, wait: Callable[[], None]) -> None:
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

    def _reshard(self, reshard: Callable[[], None]) -> None:
        reshard()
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
        if self.turns is not None:
            if self.has_gradients():
                self.turns.before_reduction(self)
                self._complete_gradients()
        elif (self.managed.is_in_backward() and self.engine.gradient_state.running) or self.has_gradients():
            self._complete_gradients()
        reduce()

    def _complete_gradients(self) -> None:
        """Fills in zeros for unused parameters and widens 16-bit gradients, so that all ranks reduce alike."""
        for info, managed in self.members:
            unsharded = self.unsharded[info]
            if unsharded.grad is None:
                if unsharded.requires_grad:
                    managed.reduce_instead(torch.zeros(info.shape, dtype=info.dtype, device=self.managed.device))
            elif unsharded.dtype != info.dtype:
                managed.reduce_instead(unsharded.grad.to(info.dtype))
                unsharded.grad = None

    def take_turns(self, turns: Turns) -> None:
        """From now on, each of the group's collectives waits until all ranks have chosen it."""
        self.turns = turns
        self.managed.before_all_gather(partial(turns.before_gather, self))

    def join_gather(self) -> None:
        """Sends this rank's shards to the ranks that need the group."""
        fsdp_control.join_all_gather(self.managed)

    def join_reduction(self) -> None:
        """Takes part in other ranks' reduction of the group, with the gradients that this one has so far."""
        self._complete_gradients()
        with fsdp_control.out_of_turn(self.managed) as reduce:
            reduce()

    def has_gradients(self) -> bool:
        """Returns whether any gradient waits to be reduced."""
        return any(unsharded.grad is not None for unsharded in self.unsharded.values())

    def drop_gradients(self) -> None:
        """Drops the gradients that wait to be reduced."""
        for member in self.members:
            member.managed.reduce_instead(None)
        for unsharded in self.unsharded.values():
            unsharded.grad = None


def _info_of(param: fsdp.Parameter) -> ParamInfo:
    info = param_info_of(param.sharded)
    assert info is not None, "FSDP manages only parameters that the engine has given it"
    return info
