"""What engines ask of autograd. Its private names that we use are here."""

from collections.abc import Callable

import torch


def pass_id() -> int:
    """The number of the backward pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return pass_id() != -1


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
