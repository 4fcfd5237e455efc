"""The `Accelerator`'s part in a step: the backward pass, autocast and clipping."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from shardwright._compat import accelerate_state
from shardwright.engines.base import param_info_of
from shardwright.integrations.accelerate.preparing import Preparing
from shardwright.integrations.accelerate.settings import unsupported
from shardwright.step import clipping
from shardwright.step.loss import run_backward

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stepping(Preparing):
    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Runs the backward pass of the loss divided by `gradient_accumulation_steps`, and scaled under fp16.

        Args:
            loss: This micro-batch's loss.
            **kwargs: The keywords of `Tensor.backward`.

        Example:
            accelerator.backward(loss)
        """
        if self._unbound:  # no model of theirs was prepared, so their tensors are synchronized by themselves
            self._bind([], self._unbound, self._settings)
            self._unbound = []
        steps = self.gradient_accumulation_steps
        run_backward(loss if steps == 1 else loss / steps, None, kwargs)

    def no_sync(self, model: Any) -> Any:
        """Puts off the reduction of gradients, where the engine can.

        Args:
            model: A prepared model.

        Returns:
            A context for a forward and a backward pass.

        Example:
            with accelerator.no_sync(model):
                accelerator.backward(model(batch).loss)
        """
        return getattr(model, "no_sync", nullcontext)()

    @staticmethod
    def trigger_sync_in_backward(model: Any) -> Any:
        """Does nothing, since gradients that no backward pass has reduced are reduced before the step.

        Args:
            model: A prepared model.

        Returns:
            An empty context.

        Example:
            with accelerator.trigger_sync_in_backward(model):
                accelerator.backward(loss)
        """
        return nullcontext()

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        """Does nothing while all ranks get equally many batches, and raises if they may not.

        Args:
            joinables: Has no effect.
            even_batches: Whether they do. By default, the accelerator's own setting.

        Returns:
            An empty context.

        Example:
            with accelerator.join_uneven_inputs([model]):
                train()
        """
        if self.num_processes > 1 and not (self.even_batches if even_batches is None else even_batches):
            raise unsupported("join_uneven_inputs", "Leave even_batches on.")
        return nullcontext()

    def autocast(self, autocast_handler: Any = None) -> Any:
        """Applies mixed precision to code outside the model.

        Args:
            autocast_handler: An `AutocastKwargs`, in place of the accelerator's own.

        Returns:
            A context, which is empty without mixed precision.

        Example:
            with accelerator.autocast():
                loss = criterion(logits, labels)
        """
        handler = autocast_handler or self.autocast_handler
        if not self.native_amp:
            return nullcontext()
        return torch.autocast(
            self.device.type, AUTOCAST[self.mixed_precision], **(handler.to_kwargs() if handler else {})
        )

    @contextmanager
    def _as_if_due(self) -> Iterator[None]:
        """Treats the step as due, since accelerate clips whenever it is asked to, also while it accumulates."""
        self._forced = True
        try:
            yield
        finally:
            self._forced = False

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Finishes reducing the gradients, and divides them by the fp16 loss scale.

        Args:
            optimizer: The optimizer, or a list of them, whose gradients are meant. By default, all that are prepared.

        Example:
            accelerator.unscale_gradients(opt)
        """
        if optimizer is None:
            optimizer = accelerate_state.optimizers_of(self)
        with self._as_if_due():
            clipping.finish_gradients(clipping.params_in(optimizer))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor | None:
        """Clips gradients by their global norm, on every engine. Every rank calls it.

        Args:
            parameters: A parameter, or an iterable of them.
            max_norm: The largest norm to allow.
            norm_type: The order of the norm, which may be `inf`.

        Returns:
            The norm before clipping.

        Example:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        """
        with self._as_if_due():
            return clipping.clip_by_norm(_with_gradients(parameters), float(max_norm), float(norm_type))

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        """Clamps each element of the gradients, on every engine. Every rank calls it.

        Args:
            parameters: A parameter, or an iterable of them.
            clip_value: The largest magnitude to allow.

        Example:
            accelerator.clip_grad_value_(model.parameters(), 1.0)
        """
        infos = clipping.params_in(_with_gradients(parameters))
        with self._as_if_due():
            clipping.finish_gradients(infos)
        for gradient in filter(torch.is_tensor, (info.engine.gradient(info) for info in infos)):
            gradient.clamp_(-clip_value, clip_value)


def _with_gradients(parameters: Any) -> list[torch.Tensor]:
    params = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    return [param for param in params if param_info_of(param) or param.grad is not None]
