"""The base class of engines under which no rank has a full gradient: ZeRO, and fairscale's stage 2.

- An *optimizer shard* is a view of the elements of a parameter that this rank steps. Its `.grad` is their gradient.
- A *placeholder* stands in the parameter's own `.grad` meanwhile, and raises if it is used.
"""

from collections.abc import Iterable
from typing import Any

import torch

from shardwright._compat.subclasses import name_of, reads_attribute, subclasses_disabled
from shardwright.distributed.sharding import ShardSpec
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.collective_order import CollectiveOrder
from shardwright.errors import ShardwrightError
from shardwright.paths import display_path


class _Placeholder(torch.Tensor):
    """Stands in `.grad` while the gradient is split among ranks. With None there, clipping would do nothing."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_attribute(function) and name_of(function) not in ("data", "T", "mT"):
            with subclasses_disabled():
                return function(*args)
        raise ShardwrightError(
            "this engine splits gradients among ranks, so `.grad` cannot be read or clipped directly.",
            "Use sw.clip_grad_norm_(model, max_norm) or max_grad_norm=; opt.grad_norm gives the norm.",
            "To look at a gradient or change it, use the weight's register_hook(), or engine='fsdp'.",
            "In place of a GradScaler, pass precision='fp16' and call sw.backward(loss).",
        )


class Partitioned(Engine):
    """Keeps reduced gradients on the optimizer shards. A subclass implements `wrap`, `reduce` and `stepping`."""

    holds_storage = True

    def watch_gradients(self, as_they_come: bool) -> None:
        """With `as_they_come` each gradient is reduced when autograd gives it, so all ranks must get them in one order.

        Without, all are reduced at the end of the backward pass.
        """
        self.as_they_come, self.gradient_order = as_they_come, CollectiveOrder(self.mesh.control)
        self.placeholders: dict[tuple[ParamInfo, torch.Size], torch.Tensor] = {}
        self.reduced: set[ParamInfo] = set()  # those with a reduced gradient, on whichever rank
        self.gradient_state.watch()

    def set_optim_shard(self, info: ParamInfo, spec: ShardSpec, elements: torch.Tensor) -> None:
        """Has this rank's optimizer step `elements`, which are the local shard of `spec` in the parameter's memory."""
        info.grad_spec = info.optim_spec = spec
        count = spec.numel()
        shape = info.shape if count == info.shape.numel() else -1
        info.optim_shard = torch.nn.Parameter(elements.detach().view(shape)) if count else None

    def add_reduced(self, info: ParamInfo, gradient: torch.Tensor | None) -> None:
        """Adds the local shard of a reduced gradient to the optimizer shard's."""
        self.reduced.add(info)
        optim_shard = info.optim_shard
        if optim_shard is not None and gradient is not None:
            gradient = gradient.view(optim_shard.shape).to(optim_shard.device, optim_shard.dtype)
            optim_shard.grad = gradient if optim_shard.grad is None else optim_shard.grad.add_(gradient)

    def put_placeholders(self) -> None:
        for info in self.reduced:
            param = info.tensor
            if param.grad is None:
                if (key := (info, param.shape)) not in self.placeholders:
                    self.placeholders[key] = param.new_empty(()).expand(param.shape).as_subclass(_Placeholder)
                param.grad = self.placeholders[key]

    def follow_cleared_gradients(self) -> None:
        """Drops the reduced gradients of parameters whose `.grad` the script has set to None by hand."""
        self.clear_gradients([info for info in self.reduced if info.tensor.grad is None])

    def begin_backward(self, sync: bool) -> None:
        self.follow_cleared_gradients()
        self.gradient_order.restart()
        for info in self.reduced:
            if isinstance(info.tensor.grad, _Placeholder):
                info.tensor.grad = None

    def on_gradient(self, info: ParamInfo, gradient: torch.Tensor | None, repeated: bool) -> torch.Tensor | None:
        if self.as_they_come and repeated:
            raise ShardwrightError(
                f"{display_path(info.path)} got two gradients in one backward pass, as reentrant checkpointing gives a "
                f"module that runs twice, and {self.capabilities.spelled} has reduced the first already.",
                "Checkpoint with use_reentrant=False, or use engine='fsdp'.",
            )
        if self.as_they_come and self.mesh.shard.size > 1:
            self.gradient_order.visit(info.index, lambda: f"the gradient of {display_path(info.path)}")
        return gradient

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        if self.as_they_come and self.mesh.shard.size > 1:
            self.gradient_order.visit(-1, lambda: "the end of the backward pass")
        if sync or not self.defers_reduction:
            self.reduce(arrived)
        self.put_placeholders()

    def reduce(self, arrived: set[int]) -> None:
        """Completes the reduction, and gives the optimizer shards their gradients."""
        raise NotImplementedError

    def count_sent(self, arrived: set[int]) -> int:
        return len(arrived) if self.as_they_come else 0

    def abandon_backward(self, arrived: set[int]) -> None:
        if self.as_they_come and arrived:  # which empties the engine's buckets
            self.reduce(arrived)
        self.put_placeholders()

    def reduce_deferred(self) -> None:
        self.follow_cleared_gradients()
        self.reduce(set())
        self.put_placeholders()

    def reduce_assigned(self, infos: list[ParamInfo], after_backward: bool) -> None:
        self.follow_cleared_gradients()
        for info in infos:
            if info.trains and info.tensor.grad is not None and not isinstance(info.tensor.grad, _Placeholder):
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
            info.tensor.grad
            for info in infos
            if info.tensor is not info.optim_shard and type(info.tensor.grad) is torch.Tensor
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

    def fill_missing_gradients(self, infos: list[ParamInfo]) -> None:
        """Gives zeros to the parameters without a gradient, so that all ranks reduce the same tensors."""
        for info in infos:
            if info.tensor.grad is None or isinstance(info.tensor.grad, _Placeholder):
                info.tensor.grad = torch.zeros_like(info.tensor)
