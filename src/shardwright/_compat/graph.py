"""The numbers that autograd gives to its nodes in the order of their making, and the start of a backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node

from shardwright._compat.probes import require

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # of this thread


def number_of(node: Node) -> int:
    return node._sequence_nr()


def before_every_backward(callback: Callable[[list[Node]], None]) -> None:
    """Shows the callback the nodes at which each later `backward()` or `autograd.grad()` of the process starts."""
    run = torch.autograd._engine_run_backward

    def announced(outputs: Sequence[torch.Tensor | GradientEdge], *args: Any, **kwargs: Any) -> Any:
        nodes = [output.node if isinstance(output, GradientEdge) else output.grad_fn for output in outputs]
        callback([node for node in nodes if node is not None])
        return run(outputs, *args, **kwargs)

    torch.autograd._engine_run_backward = announced  # type: ignore[assignment]


def check() -> None:
    for function in (torch.autograd.backward, torch.autograd.grad):
        require("_engine_run_backward" in function.__code__.co_names, "every backward pass starts in one function")
    with torch.inference_mode(False), torch.enable_grad():
        before = next_node_number()
        node = torch.ones(1, device="cpu", requires_grad=True).neg().grad_fn
    require(node is not None and before <= number_of(node) < next_node_number(), "nodes are numbered as they are made")
