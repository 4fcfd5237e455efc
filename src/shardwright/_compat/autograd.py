"""Autograd's running backward pass, and the nodes that add to `.grad`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from shardwright._compat.probes import require

_ended = -1  # a pass that autograd still counts as running, since we are in its last callback


def pass_id() -> int:
    """The number of the backward pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return pass_id() not in (-1, _ended)


@contextmanager
def after_the_pass() -> Iterator[None]:
    """Has code in a pass's last callback count as the training loop's, for `in_backward`."""
    global _ended
    before, _ended = _ended, pass_id()
    try:
        yield
    finally:
        _ended = before


def queue_callback(callback: Callable[[], None]) -> None:
    """Runs it when the current backward pass has no nodes left, after the callbacks that were queued earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulator_of(leaf: torch.Tensor) -> torch.autograd.graph.Node:
    """The node that adds to a leaf's `.grad`. Autograd drops it, with its hooks, once nobody holds it."""
    required = leaf.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf.requires_grad_(True)).node
        leaf.requires_grad_(required)
    return node


def leaf_of(node: torch.autograd.graph.Node) -> torch.Tensor | None:
    """Returns the tensor whose `.grad` the node adds to, or None for any other kind of node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None  # type: ignore[attr-defined]


def check() -> None:
    leaf, events = torch.ones(1, device="cpu"), []
    node = accumulator_of(leaf.requires_grad_())

    def arrive(_gradients: object) -> None:
        events.append(f"arrived {in_backward()}")
        queue_callback(lambda: queue_callback(lambda: events.append("nested")))
        queue_callback(lambda: events.append(f"queued {leaf.grad is not None}"))

    node.register_prehook(arrive)
    with torch.inference_mode(False), torch.enable_grad():
        leaf.sum().backward()
    require(events == ["arrived True", "queued True", "nested"], "callbacks run in order, after the last gradient")
    require(not in_backward() and leaf_of(node) is leaf, "a leaf's accumulator is the node that autograd runs")
