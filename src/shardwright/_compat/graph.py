"""The numbers that autograd gives to its nodes in the order of their making."""

from collections.abc import Callable

import torch
from torch.autograd.graph import Node

from shardwright._compat.probes import require

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # of this thread


def number_of(node: Node) -> int:
    return node._sequence_nr()


def check() -> None:
    with torch.inference_mode(False), torch.enable_grad():
        before = next_node_number()
        node = torch.ones(1, device="cpu", requires_grad=True).neg().grad_fn
    require(node is not None and before <= number_of(node) < next_node_number(), "nodes are numbered as they are made")
