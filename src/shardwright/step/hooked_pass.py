"""Runs shared hooks as one process would: once in a backward pass, on the whole gradient of the global batch.

The hooks need this pass's gradient apart from those that have accumulated, which there are two ways to get:

- Where the engine reduces in this pass, the earlier sum is *set aside* until the hooks have run.
- Where it would put that off, the new gradient is *withheld* from it, and averaged here.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from shardwright._compat.autograd import after_the_pass
from shardwright._compat.gradient_hooks import ON_GRADIENT, POST_ACCUMULATE
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.full_tensors import average
from shardwright.engines.partitioned import Partitioned
from shardwright.engines.sparse import no_rows, sparse_mean
from shardwright.step.backward import LossScaling
from shardwright.step.hooks import ParamHooks, compare


class HookedPass:
    """One model's share in a backward pass, if it has shared hooks."""

    def __init__(
        self,
        engine: Engine,
        params: list[ParamHooks],
        scaling: LossScaling,
        micro_batches: Callable[[ParamInfo], int],
        leaves_unreduced: bool,
    ) -> None:
        self.engine, self.params, self.scaling = engine, params, scaling
        self.divisors = {hooks.info: float(micro_batches(hooks.info)) for hooks in params}  # of the step's mean
        self.withheld: dict[ParamInfo, torch.Tensor | None] = {}
        self.set_aside: dict[ParamInfo, torch.Tensor] = {}
        for hooks in params:
            info = hooks.info
            if leaves_unreduced or engine.capabilities.one_process or engine.takes_sparse(info):
                self.withheld[info] = None
            elif hooks.shared[ON_GRADIENT] and (earlier := engine.gradient(info)) is not None:
                self.set_aside[info] = earlier.clone()
                earlier.zero_()

    def withhold(self, info: ParamInfo, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """Returns what the engine is to get of an arriving gradient."""
        if gradient is None or info not in self.withheld:
            return gradient
        earlier = self.withheld[info]
        self.withheld[info] = gradient.detach().clone() if earlier is None else _sum(earlier, gradient.detach())
        return None

    @torch.no_grad()
    def run_gradient_hooks(self, got_gradient: set[int]) -> None:
        """All ranks call it, once the engine has reduced. A parameter that no rank has used is left out."""
        engine = self.engine
        used = {hooks.info.index for hooks in self.params} & got_gradient
        if not engine.capabilities.one_process:
            _, used = compare(engine.mesh.control, "the gradient hooks", used, len(engine.params))
        self.params = [hooks for hooks in self.params if hooks.info.index in used]
        weight = self.mean_loss_weight()
        self.divisors = {info: divisor * weight for info, divisor in self.divisors.items()}
        for hooks in self.params:
            info = hooks.info
            if info in self.withheld:
                self.add(info, self.hooked(hooks, self.mean_of_withheld(info)))
            elif hooks.shared[ON_GRADIENT]:
                self.write(info, self.hooked(hooks, self.gather(info)))
        self.restore()

    def restore(self) -> None:
        """Adds back what was set aside."""
        while self.set_aside:
            info, earlier = self.set_aside.popitem()
            if (gradient := self.engine.gradient(info)) is not None:
                gradient.add_(earlier)

    def mean_loss_weight(self) -> float:
        mesh = self.engine.mesh
        if self.scaling.loss_weight is None:
            return 1.0
        total = torch.tensor(float(self.scaling.loss_weight), dtype=torch.float64, device="cpu")
        if mesh.job.size > 1:
            dist.all_reduce(total, group=mesh.control.group)
        return float(total) / mesh.job.size or 1.0

    def hooked(self, hooks: ParamHooks, gradient: torch.Tensor) -> torch.Tensor:
        """Returns the full gradient as the hooks leave it. They see it at the size that it has in the step."""
        if not hooks.shared[ON_GRADIENT]:
            return gradient
        factor = self.scaling.scale * self.divisors[hooks.info]
        result = hooks.transformed(gradient / factor) * factor  # neither tensor is one that a hook may have kept
        if self.scaling.scale != 1 and not (gradient.is_sparse or result.is_sparse):
            result = result.where(gradient.isfinite(), math.inf)  # or a clamp would hide fp16's overflow
        replicas = hooks.info.grad_spec.replicas
        if replicas.size > 1 and not (result.is_sparse or self.engine.capabilities.one_process):
            result = result.contiguous()
            dist.broadcast(result, replicas.job_ranks[0], replicas.group)  # a hook may draw noise
        return result

    # From the engine's form of a gradient to the full tensor, and back

    def mean_of_withheld(self, info: ParamInfo) -> torch.Tensor:
        engine, own = self.engine, self.withheld.pop(info)
        if engine.takes_sparse(info):
            return sparse_mean(no_rows(info.tensor) if own is None else own, engine.mesh)
        if own is None:
            own = torch.zeros(info.shape, dtype=info.dtype, device=engine.mesh.device)
        average([own], engine.mesh)
        return own

    def add(self, info: ParamInfo, full: torch.Tensor) -> None:
        engine, param = self.engine, info.tensor
        if isinstance(engine, Partitioned):
            engine.add_reduced(info, info.grad_spec.select(full).clone())
            engine.put_placeholders()
        else:  # it is the same on all ranks, so a reduction that is still to come leaves it as it is
            param.grad = full if param.grad is None else _sum(param.grad, full)

    def gather(self, info: ParamInfo) -> torch.Tensor:
        spec, shard = info.grad_spec, self.engine.gradient(info)
        full = torch.zeros(info.shape, dtype=info.dtype, device=self.engine.mesh.device)
        if shard is not None:
            spec.put(full, shard)
        if spec.shards.size > 1:
            dist.all_reduce(full, group=spec.shards.group)
        return full

    def write(self, info: ParamInfo, full: torch.Tensor) -> None:
        if (shard := self.engine.gradient(info)) is not None:
            shard.copy_(info.grad_spec.select(full.to_dense()).reshape(shard.shape))

    # Hooks that run after the gradient has been added

    @torch.no_grad()
    def run_post_hooks_inside_window(self, rescale: Callable[[list[ParamInfo], float], None]) -> None:
        """No step is due, so the hooks are shown the sum so far, at the size that it will have in the step."""
        for hooks in self.with_post_hooks():
            info, overflowed = hooks.info, None
            if self.scaling.scale != 1 and (gradient := self.engine.gradient(info)) is not None:
                overflowed = None if gradient.is_sparse else ~gradient.isfinite().all()
            rescale([info], 1 / self.divisors[info])
            self.run_post_hooks(hooks)
            rescale([info], self.scaling.scale)
            if overflowed is not None and (gradient := self.engine.gradient(info)) is not None:
                gradient.masked_fill_(overflowed, math.inf)

    @torch.no_grad()
    def run_post_hooks_before_step(self) -> None:
        """The gradients are final, so a hook may do what the loop may, such as step an optimizer."""
        for hooks in self.with_post_hooks():
            if isinstance(self.engine, Partitioned):  # which could not step on the full gradient that the hook sees
                self.run_post_hooks(hooks)
            else:
                with after_the_pass():
                    self.run_post_hooks(hooks)

    def with_post_hooks(self) -> list[ParamHooks]:
        return [hooks for hooks in self.params if hooks.shared[POST_ACCUMULATE]]

    def run_post_hooks(self, hooks: ParamHooks) -> None:
        with self.readable_gradient(hooks.info):
            for hook in list(hooks.by_kind[POST_ACCUMULATE].values()):
                hook(hooks.info.tensor)

    @contextmanager
    def readable_gradient(self, info: ParamInfo) -> Iterator[None]:
        """Where `.grad` is a placeholder, puts the full gradient there, and takes back what is left in it."""
        engine, param = self.engine, info.tensor
        if not isinstance(engine, Partitioned):
            yield
            return
        unreduced = param.grad if type(param.grad) is torch.Tensor else None
        param.grad = stand_in = param.new_empty(()).expand(param.shape)
        stand_in.data = self.gather(info)  # `.grad =` would refuse its shape, since ZeRO-3's parameter is empty
        try:
            yield
        finally:
            left, param.grad = param.grad, unreduced
            engine.put_placeholders()
        if left is None:
            engine.clear_gradients([info])
        else:
            self.write(info, left)


def _sum(own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Adds in place where it can. A sparse tensor cannot take in a dense one."""
    return other + own if own.is_sparse else own.add_(other)
