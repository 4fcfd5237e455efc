"""Keeps a summed loss right inside `maybe_context_parallel`, in a script that was written for accelerate's.

There the block cuts its buffers, so a rank's loss sums 1/N of the tokens. Here they stay whole, and it sums all of
them. A mean over tokens is the same either way. A sum that is divided by `num_items_in_batch` depends on the count:

| the tokens were counted | the count is | so |
|---|---|---|
| inside a block | N times accelerate's, like the sum | nothing changes |
| before the block | accelerate's | it is multiplied by N, which gives the mean of accelerate's N losses |

A script that has not read the buffers inside the block cannot have counted them there. One that has gets a warning.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from shardwright._compat.patching import patched
from shardwright.engines.boundary import boundary_of
from shardwright.options.reading import warn_once


class SummedLoss:
    """One for each `Accelerator`, since a script may count in one block and call the model in the next."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._counts_in_blocks = False
        self._watched: list[torch.Tensor] = []
        self._was_read = self._was_called = False  # in the current block

        # Lent to the buffers until the model is called, to see whether the script computes anything from them.
        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return self._run(func, args, kwargs or {})

        self._watched_class = Watched

    @contextmanager
    def block(self, models: Sequence[nn.Module], buffers: Sequence[torch.Tensor]) -> Iterator[None]:
        self._watched = [tensor for tensor in buffers if type(tensor) is torch.Tensor]
        self._was_read = not buffers or len(self._watched) < len(buffers)  # a subclass cannot be watched
        self._was_called = False
        with ExitStack() as undo:
            for model in models:
                if boundary := boundary_of(model):
                    undo.enter_context(patched(boundary, edit_keywords=self._scale_count))
            undo.callback(self._end_watch)
            self._set_class(self._watched_class)
            yield
        self._counts_in_blocks |= self._was_read and not self._was_called

    def _set_class(self, cls: type[torch.Tensor]) -> None:
        for tensor in self._watched:
            tensor.__class__ = cls

    def _end_watch(self) -> None:
        self._set_class(torch.Tensor)
        self._watched = []

    @torch.compiler.disable
    def _run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._set_class(torch.Tensor)
        result = function(*args, **kwargs)
        unchanged = any(result is tensor for tensor in self._watched)  # as from `to` with the device that it is on
        if unchanged or isinstance(result, torch.device | torch.dtype):
            self._set_class(self._watched_class)
        else:
            self._was_read = True
        return result

    @torch.compiler.disable
    def _scale_count(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        self._end_watch()
        self._was_called = True
        count = kwargs.get("num_items_in_batch")
        if count is None:
            self._was_read = True  # a count for a later call may be made unseen
            _warn_of_own_loss(kwargs)
            return kwargs
        if self._was_read or self._counts_in_blocks:
            _warn_of_count()
            return kwargs
        return {**kwargs, "num_items_in_batch": count * self._ranks}


def _warn_of_count() -> None:
    warn_once(
        "inside maybe_context_parallel() the buffers stay whole, and they may have been read there, so "
        "num_items_in_batch is taken to be counted inside the block. If it was counted before, the gradients are "
        "cp_size times too large: then multiply it by cp_size."
    )


def _warn_of_own_loss(kwargs: dict[str, Any]) -> None:
    if torch.is_grad_enabled() and kwargs.get("labels") is None:
        warn_once(
            "inside maybe_context_parallel() the logits are of the whole sequence, and the script computes its own "
            "loss. A mean over tokens is right. A sum that is divided by a count from before the block is cp_size "
            "times accelerate's: divide it by cp_size."
        )
