"""Where `torch.utils.checkpoint` keeps the function that it will call again in the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint as checkpointing

from shardwright._compat.patching import patched
from shardwright._compat.probes import require


def recomputation_wrapped(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> AbstractContextManager[None]:
    """A `checkpoint(function)` inside the block, of either kind, recomputes with `wrap(function)`."""
    reentrant, other = checkpointing.CheckpointFunction, checkpointing._checkpoint_without_reentrant_generator

    def apply(function: Callable[..., Any], /, *args: Any) -> Any:
        return reentrant.apply(wrap(function), *args)

    def generate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return other(wrap(function), *args, **kwargs)

    return patched(
        checkpointing, CheckpointFunction=SimpleNamespace(apply=apply), _checkpoint_without_reentrant_generator=generate
    )


def check() -> None:
    wrapped = []

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        wrapped.append(function)
        return function

    with recomputation_wrapped(wrap):
        for reentrant in (True, False):
            tensor = torch.ones(1, device="cpu", requires_grad=True)
            checkpointing.checkpoint(torch.sin, tensor, use_reentrant=reentrant, preserve_rng_state=False)
    require(wrapped == [torch.sin] * 2, "checkpoint() hands its function to one of these two")
