"""The common ground of engines that take `.grad` away: each rank keeps the gradient of its own operands."""

from collections.abc import Iterable
from typing import Any

import torch

from shardwright.engines.base import Engine
from shardwright.engines.lockstep import Lockstep
from shardwright.engines.weights import Span, Weight
from shardwright.errors import ShardwrightError
from shardwright.paths import shown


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
        self.in_order, self.gradient_order = in_order, Lockstep(self.here.peers)
        self.marks: dict[tuple[Weight, torch.Size], torch.Tensor] = {}
        self.reduced: set[Weight] = set()  # those with a reduced gradient, on whichever rank
        self.norm_group = self.here.group
        self.gradient_state.watch()

    def own(self, weight: Weight, span: Span, elements: torch.Tensor) -> None:
        """Makes these elements, which are the weight's own memory, this rank's operand."""
        whole = span == (0, weight.shape.numel())
        operand = torch.nn.Parameter(elements.detach().view(weight.shape if whole else -1))
        weight.operand, weight.operand_span = operand if span[1] > span[0] else None, span
        weight.split_gradient = True

    def collect(self, weight: Weight, gradient: torch.Tensor | None) -> None:
        """Adds this rank's part of a reduced gradient."""
        self.reduced.add(weight)
        operand = weight.operand
        if operand is not None and gradient is not None:
            gradient = gradient.view(operand.shape).to(operand.device, operand.dtype)
            operand.grad = gradient if operand.grad is None else operand.grad.add_(gradient)

    def mark(self) -> None:
        for weight in self.reduced:
            param = weight.param
            if param.grad is None:
                if (key := (weight, param.shape)) not in self.marks:
                    self.marks[key] = param.new_empty(()).expand(param.shape).as_subclass(_Elsewhere)
                param.grad = self.marks[key]

    def notice_clearing(self) -> None:
        """The user may have set `.grad` to None themselves."""
        self.clear_gradients([weight for weight in self.reduced if weight.param.grad is None])

    def begin_backward(self, sync: bool) -> None:
        self.notice_clearing()
        self.gradient_order.restart()
        for weight in self.reduced:
            if isinstance(weight.param.grad, _Elsewhere):
                weight.param.grad = None

    def on_gradient(self, weight: Weight, gradient: torch.Tensor | None, repeated: bool) -> torch.Tensor | None:
        if self.in_order and repeated:
            raise ShardwrightError(
                f"{shown(weight.path)} got two gradients in one backward pass, as reentrant checkpointing gives a "
                f"module that runs twice, and {self.traits.spelled} has reduced the first already.",
                "Checkpoint with use_reentrant=False, or use engine='fsdp'.",
            )
        if self.in_order and self.here.size > 1:
            self.gradient_order.visit(weight.index, lambda: f"the gradient of {shown(weight.path)}")
        return gradient

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        if self.in_order and self.here.size > 1:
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

    def reduce_assigned(self, weights: list[Weight], after_backward: bool) -> None:
        self.notice_clearing()
        for weight in weights:
            if weight.trains and weight.param.grad is not None and not isinstance(weight.param.grad, _Elsewhere):
                raise ShardwrightError(
                    f"the gradient of {shown(weight.path)} was assigned, and {self.traits.label} cannot reduce it.",
                    "Compute it with backward(), or use engine='ddp'.",
                )

    def gradient(self, weight: Weight) -> torch.Tensor | None:
        return None if weight.operand is None else weight.operand.grad

    def gradients(self, weights: Iterable[Weight]) -> list[torch.Tensor]:
        weights = list(weights)
        unreduced = [w.param.grad for w in weights if w.param is not w.operand and type(w.param.grad) is torch.Tensor]
        return super().gradients(weights) + unreduced

    def clear_gradients(self, weights: Iterable[Weight], set_to_none: bool = True) -> None:
        for weight in weights:
            if set_to_none:
                self.reduced.discard(weight)
                weight.param.grad = None
                if weight.operand is not None:
                    weight.operand.grad = None
            else:
                for gradient in self.gradients([weight]):
                    gradient.zero_()

    def fill_missing(self, weights: list[Weight]) -> None:
        """So that every rank reduces the same tensors."""
        for weight in weights:
            if weight.param.grad is None or isinstance(weight.param.grad, _Elsewhere):
                weight.param.grad = torch.zeros_like(weight.param)
