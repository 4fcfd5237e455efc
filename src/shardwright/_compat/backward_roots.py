"""The function through which every backward pass enters autograd's engine. Nothing public runs before a pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shardwright._compat.patching import patched
from shardwright._compat.probes import require

Root = torch.Tensor | torch.autograd.graph.GradientEdge
# Given the roots and `retain_graph`, it returns a context for the pass, which yields further roots.
Extension = Callable[[Sequence[Root], bool], AbstractContextManager[list[torch.Tensor]]]


def _extended(run: Callable[..., Any], extension: Extension) -> Callable[..., Any]:
    def run_backward(roots: Any, gradients: Any, retain_graph: bool, *args: Any, **kwargs: Any) -> Any:
        with extension(roots, retain_graph) if kwargs.get("accumulate_grad") else nullcontext([]) as more:
            gradients = (*gradients, *map(torch.zeros_like, more))
            return run((*roots, *more), gradients, retain_graph, *args, **kwargs)

    return run_backward


def extend_backward(extension: Extension) -> None:
    """Lets `extension` add roots, with gradients of zero, to each later `backward()`. `autograd.grad` is left alone."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = _extended(autograd._engine_run_backward, extension)


def check() -> None:
    autograd: Any = torch.autograd
    used, unused = (torch.ones(1, device="cpu", requires_grad=True) for _ in range(2))
    run = _extended(autograd._engine_run_backward, lambda *_: nullcontext([unused * 2]))
    with patched(autograd, _engine_run_backward=run):
        used.sum().backward()
    require(used.grad is not None and unused.grad is not None, "backward() hands its roots to _engine_run_backward")
