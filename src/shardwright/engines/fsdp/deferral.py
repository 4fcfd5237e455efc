"""Puts off the reduction of gradients until a step is due, for the groups with `reshard="step"`.

Meanwhile each rank *sums* its own full gradients, in the dtype of the master weights. A parameter for which any rank
may have a sum is *owed*, and that is the same on all ranks. Its `.grad` is a shard that lacks what is owed, so a
script that uses the values of one has everything reduced first. If it had no `.grad`, it gets a *placeholder*: zeros
that take no memory.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import torch

from shardwright._compat.dtensor import dtensor_like, replace_shard, shard_of
from shardwright._compat.subclasses import subclasses_disabled
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.fsdp.layout import Layout
from shardwright.engines.fsdp.tensors import adopt

_EVERY_RANK = (
    "With reshard='step', gradients are not reduced inside an accumulation window until the script uses one, so every "
    "rank must do that. Or use it under `if opt.will_step:`, or pass reshard='backward'."
)


class Deferring(Protocol):
    """A parameter group."""

    def trained_now(self) -> list[ParamInfo]: ...

    def reduce_owed(self) -> None: ...


class Deferral:
    """What one model has put off."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.groups: list[Deferring] = []
        self.is_on = False  # in the running backward pass
        self.sums: dict[ParamInfo, torch.Tensor] = {}
        self.owed: set[ParamInfo] = set()
        self.placeholders: dict[ParamInfo, torch.Tensor] = {}
        self.after_reduction: Callable[[], None] = lambda: None

    def take_gradients(self, unsharded: Mapping[ParamInfo, torch.Tensor]) -> None:
        """Moves what a pass has given these unsharded parameters to the sums."""
        with subclasses_disabled():
            for info, param in unsharded.items():
                gradient, param.grad = param.grad, None
                if gradient is not None and info in self.sums:
                    self.sums[info].add_(gradient)
                elif gradient is not None:
                    self.sums[info] = gradient.to(info.dtype)

    def end_pass(self) -> None:
        """Notes what a pass that has reduced nothing owes, also for the blocks that this rank has skipped."""
        for info in (*(info for group in self.groups for info in group.trained_now()), *self.sums):
            if info not in self.owed:
                self.owed.add(info)
                with subclasses_disabled():
                    if info.tensor.grad is None:
                        shard = shard_of(info.tensor)
                        zeros = shard.new_zeros(()).expand(shard.shape)
                        info.tensor.grad = self.placeholders[info] = dtensor_like(info.tensor, zeros)
                    adopt(info.tensor.grad, info.tensor.shard_layout)  # type: ignore[attr-defined]

    def take(self, info: ParamInfo) -> torch.Tensor | None:
        """Hands over this rank's sum, to be reduced."""
        self.owed.discard(info)
        return self.sums.pop(info, None)

    def materialize(self, infos: Iterable[ParamInfo]) -> None:
        """Gives these parameters' placeholders memory, so that they can be written."""
        for info in infos:
            if (placeholder := self.placeholders.pop(info, None)) is not None:
                replace_shard(placeholder, torch.zeros_like(shard_of(info.tensor)))

    def reduce_into_placeholders(self, infos: Iterable[ParamInfo], reduce: Callable[[], None]) -> None:
        """Runs FSDP's reduction, whose result becomes their memory. FSDP would add it to theirs."""
        taken = {info: self.placeholders.pop(info) for info in infos if info in self.placeholders}
        for info in taken:
            info.tensor.grad = None
        reduce()
        for info, placeholder in taken.items():
            assert info.tensor.grad is not None
            replace_shard(placeholder, shard_of(info.tensor.grad))
            info.tensor.grad = placeholder

    def forget(self, infos: Iterable[ParamInfo]) -> None:
        if self.owed or self.sums:
            for info in infos:
                self.take(info)
                self.materialize([info])

    def reduce(self) -> None:
        """Adds all that is owed to `.grad`. All ranks call it."""
        if self.owed:
            self.materialize(list(self.placeholders))
            for group in reversed(self.groups):
                group.reduce_owed()
            self.after_reduction()

    def before_use(self, info: ParamInfo, layout: Layout, shard: torch.Tensor) -> None:
        """The script uses the values of a tensor that is sharded like the parameter, which may be its gradient."""
        if info not in self.owed or (gradient := info.tensor.grad) is None:
            return
        if shard_of(gradient).untyped_storage() is not shard.untyped_storage():
            return
        if self.engine.gradient_state.running:  # a hook, which sees what has been reduced so far
            self.materialize([info])
        else:
            layout.mesh.control.barrier(f"a use of the gradient of {layout.path}", hint=_EVERY_RANK)
            self.engine.gradient_state.reduce_early()
