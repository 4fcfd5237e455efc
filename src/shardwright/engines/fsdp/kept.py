"""Keeps a group's gathered weights in memory after FSDP has resharded it, for `reshard="backward"` and `"step"`.

FSDP goes through its states as ever, so the modules hold the sharded parameters between two uses, and the loop sees no
difference. Only the memory stays. The next use gathers the weights that are *missing*, which after a step are the
trained ones alone. All ranks must miss the same weights, so whatever drops one happens on all of them.
"""

from collections.abc import Callable, Iterable

import torch

from shardwright._compat import fsdp, fsdp_control
from shardwright._compat.autograd import in_backward
from shardwright._compat.dtensor import shard_of
from shardwright._compat.subclasses import subclasses_disabled
from shardwright._compat.tensors import version_of
from shardwright.engines.base import ParamInfo


class Kept:
    """The gathered weights of one group that still equal their shards."""

    def __init__(self, managed: fsdp.ParameterGroup, params: dict[ParamInfo, fsdp.Parameter], until: str) -> None:
        self.managed, self.params, self.until_step = managed, params, until == "step"
        self.versions: dict[ParamInfo, int] = {}  # of each one's shard, when it was gathered
        self.call_has_grad = False  # reentrant checkpointing runs a block without gradients, inside a call with them
        self.awaits_backward = False
        managed.postpone_all_gathers()
        for param in params.values():
            param.keep_memory()

    def __contains__(self, info: ParamInfo) -> bool:
        return info in self.versions

    def is_complete(self) -> bool:
        return len(self.versions) == len(self.params)

    def gather(self, wait: Callable[[], None]) -> None:
        """Gathers what is missing, and puts all of the group's unsharded parameters into their modules."""
        missing = [] if self.is_complete() else [info for info in self.params if info not in self.versions]
        fsdp_control.gather_only(self.managed, [self.params[info] for info in missing], wait)
        self.versions |= {info: self._version(info) for info in missing}

    def after_reshard(self, was_unsharded: bool) -> None:
        if self.until_step:
            return
        if was_unsharded and (self.call_has_grad or torch.is_grad_enabled()):
            self.awaits_backward = True
        if in_backward() or not self.awaits_backward:
            self.drop_all()

    def drop(self, infos: Iterable[ParamInfo]) -> None:
        """Frees these weights. The group must be resharded."""
        for info in infos:
            if self.versions.pop(info, None) is not None:
                self.params[info].free()

    def drop_all(self) -> None:
        self.awaits_backward = False
        self.drop(list(self.versions))

    def drop_for_step(self) -> None:
        """Frees all but the frozen weights, which an optimizer passes over."""
        if not self.until_step:
            self.drop_all()
        with subclasses_disabled():
            self.drop([info for info in self.versions if info.tensor.requires_grad or info.tensor.grad is not None])

    def outdated(self) -> list[ParamInfo]:
        """Returns the weights whose shards were written past the engine, as through `to_local()`."""
        return [info for info, version in self.versions.items() if version != self._version(info)]

    def _version(self, info: ParamInfo) -> int:
        return version_of(shard_of(info.tensor))
