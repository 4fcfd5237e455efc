"""The function through which every backward pass enters autograd's engine. Nothing public runs before a pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node

from shardwright._compat.patching import patched
from shardwright._compat.probes import require

Root = torch.Tensor | GradientEdge
# Given the roots and `retain_graph`, it returns a context for the pass, which yields further roots.
Extension = Callable[[Sequence[Root], bool], AbstractContextManager[list[torch.Tensor]]]
Watcher = Callable[[list[Node]], None]
Observer = Callable[[Sequence[object]], AbstractContextManager[None]]


class _Entry:
    """Stands in for that function."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run
        self.extensions: list[Extension] = []
        self.watchers: list[Watcher] = []
        self.observers: list[Observer] = []

    def __call__(self, roots: Any, gradients: Any, retain_graph: bool, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for observer in self.observers if kwargs.get("accumulate_grad") else ():
                stack.enter_context(observer((*roots, *gradients)))
            for extension in self.extensions if kwargs.get("accumulate_grad") else ():
                more = stack.enter_context(extension(roots, retain_graph))
                roots, gradients = (*roots, *more), (*gradients, *map(torch.zeros_like, more))
            nodes = [root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots]
            for watcher in self.watchers:
                watcher([node for node in nodes if node is not None])
            return self.run(roots, gradients, retain_graph, *args, **kwargs)


def _entry() -> _Entry:
    autograd: Any = torch.autograd
    if not isinstance(autograd._engine_run_backward, _Entry):
        autograd._engine_run_backward = _Entry(autograd._engine_run_backward)
    return autograd._engine_run_backward


def extend_backward(extension: Extension) -> None:
    """Lets `extension` add roots, with gradients of zero, to each later `backward()`. `autograd.grad` is left alone."""
    _entry().extensions.append(extension)


def before_every_backward(watcher: Watcher) -> None:
    """Shows `watcher` the nodes at which each later `backward()` or `autograd.grad()` starts, added ones included."""
    _entry().watchers.append(watcher)


def observe_backward(observer: Observer) -> None:
    """Runs each later `backward()` in the context that `observer` makes of its roots, followed by their gradients."""
    _entry().observers.append(observer)


def check() -> None:
    for function in (torch.autograd.backward, torch.autograd.grad):
        require("_engine_run_backward" in function.__code__.co_names, "every backward pass starts in one function")
    with torch.inference_mode(False), torch.enable_grad():
        used, unused = (torch.ones(1, device="cpu", requires_grad=True) for _ in range(2))
        with patched(torch.autograd, _engine_run_backward=torch.autograd.graph._engine_run_backward):
            extend_backward(lambda *_: nullcontext([unused * 2]))
            used.sum().backward()
    require(used.grad is not None and unused.grad is not None, "backward() hands its roots to _engine_run_backward")
