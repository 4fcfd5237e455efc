"""The common ground of engines that take `.grad` away: each rank keeps the gradient of its optimizer shards."""

from collections.abc import Iterable
from typing import Any

import torch

from shardwright.distributed.sharding import ShardSpec
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.collective_order import CollectiveOrder
from shardwright.errors import ShardwrightError
from shardwright.paths import display_path


class _Elsewhere(torch.Tensor):
    """Stands in `.grad` while the gradient is split among ranks. With None there, clipping would do nothing."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "__get__" and function.__self__.__name__ not in ("data", "T", "mT"):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args)
        raise ShardwrightError(
            "this engine splits gradients among ranks, so `.grad` cannot be read or clipped directly.",
            "Use sw.clip_grad_norm_(model, max_norm) or max_grad_norm=; opt.grad_norm gives the norm.",
            "In place of a GradScaler, pass precision='fp16' and call sw.backward(loss).",
        )


class Partitioned(Engine):
    holds_storage = True

    def start(self, in_order: bool) -> None:
        """`in_order` says that each gradient is reduced as it comes, and not all at the end of the pass."""
        self.in_order, self.gradient_order = in_order, CollectiveOrder(self.mesh.control)
        self.marks: dict[tuple[ParamInfo, torch.Size], torch.Tensor] = {}
        self.reduced: set[ParamInfo] = set()  # those with a reduced gradient, on whichever rank
        self.gradient_state.watch()

    def step_only(self, info: ParamInfo, spec: ShardSpec, elements: torch.Tensor) -> None:
        """Has this rank's optimizer step `elements`, which are the local shard of `spec` in the parameter's memory."""
        info.grad_spec = info.optim_spec = spec
        count = spec.numel()
        shape = info.shape if count == info.shape.numel() else -1
        info.optim_shard = torch.nn.Parameter(elements.detach().view(shape)) if count else None

    def collect(self, info: ParamInfo, gradient: torch.Tensor | None) -> None:
        """Adds this rank's part of a reduced gradient."""
        self.reduced.add(info)
        optim_shard = info.optim_shard
        if optim_shard is not None and gradient is not None:
            gradient = gradient.view(optim_shard.shape).to(optim_shard.device, optim_shard.dtype)
            optim_shard.grad = gradient if optim_shard.grad is None else optim_shard.grad.add_(gradient)

    def mark(self) -> None:
        for info in self.reduced:
            param = info.tensor
            if param.grad is None:
                if (key := (info, param.shape)) not in self.marks:
                    self.marks[key] = param.new_empty(()).expand(param.shape).as_subclass(_Elsewhere)
                param.grad = self.marks[key]

    def notice_clearing(self) -> None:
        """The user may have set `.grad` to None themselves."""
        self.clear_gradients([info for info in self.reduced if info.tensor.grad is None])

    def begin_backward(self, sync: bool) -> None:
        self.notice_clearing()
        self.gradient_order.restart()
        for info in self.reduced:
            if isinstance(info.tensor.grad, _Elsewhere):
                info.tensor.grad = None

    def on_gradient(self, info: ParamInfo, gradient: torch.Tensor | None, repeated: bool) -> torch.Tensor | None:
        if self.in_order and repeated:
            raise ShardwrightError(
                f"{display_path(info.path)} got two gradients in one backward pass, as reentrant checkpointing gives a "
                f"module that runs twice, and {self.capabilities.spelled} has reduced the first already.",
                "Checkpoint with use_reentrant=False, or use engine='fsdp'.",
            )
        if self.in_order and self.mesh.shard.size > 1:
            self.gradient_order.visit(info.index, lambda: f"the gradient of {display_path(info.path)}")
        return gradient

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        if self.in_order and self.mesh.shard.size > 1:
            self.gradient_order.visit(-1, lambda: "the end of the backward pass")
        if sync or not self.defers_reduction:
            self.reduce(arrived)
        self.mark()

    def reduce(self, arrived: set[int]) -> None:
        """Completes the reduction, and collects this rank's parts."""
        raise NotImplementedError

    def count_sent(self, arrived: set[int]) -> int:
        return len(arrived) if self.in_order else 0

    def abandon_backward(self, arrived: set[int]) -> None:
        if self.in_order and arrived:  # which empties the engine's buckets
            self.reduce(arrived)
        self.mark()

    def reduce_deferred(self) -> None:
        self.notice_clearing()
        self.reduce(set())
        self.mark()

    def reduce_assigned(self, infos: list[ParamInfo], after_backward: bool) -> None:
        self.notice_clearing()
        for info in infos:
            if info.trains and info.tensor.grad is not None and not isinstance(info.tensor.grad, _Elsewhere):
                raise ShardwrightError(
                    f"the gradient of {display_path(info.path)} was assigned, "
                    f"and {self.capabilities.label} cannot reduce it.",
                    "Compute it with backward(), or use engine='ddp'.",
                )

    def gradient(self, info: ParamInfo) -> torch.Tensor | None:
        return None if info.optim_shard is None else info.optim_shard.grad

    def gradients(self, infos: Iterable[ParamInfo]) -> list[torch.Tensor]:
        infos = list(infos)
        unreduced = [
            w.tensor.grad for w in infos if w.tensor is not w.optim_shard and type(w.tensor.grad) is torch.Tensor
        ]
        return super().gradients(infos) + unreduced

    def clear_gradients(self, infos: Iterable[ParamInfo], set_to_none: bool = True) -> None:
        for info in infos:
            if set_to_none:
                self.reduced.discard(info)
                info.tensor.grad = None
                if info.optim_shard is not None:
                    info.optim_shard.grad = None
            else:
                for gradient in self.gradients([info]):
                    gradient.zero_()

    def fill_missing(self, infos: list[ParamInfo]) -> None:
        """So that every rank reduces the same tensors."""
        for info in infos:
            if info.tensor.grad is None or isinstance(info.tensor.grad, _Elsewhere):
                info.tensor.grad = torch.zeros_like(info.tensor)
