"""Refuses a loss that takes one rank's tokens for all of them, such as a mean that a block keeps on itself.

In autograd's graph, every path from the loss into a split block must pass a node that makes a part whole.
"""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from shardwright._compat.autograd import in_backward
from shardwright._compat.backward_roots import before_every_backward
from shardwright.errors import ShardwrightError
from shardwright.transforms.context_parallel.attention import current_region
from shardwright.transforms.context_parallel.collectives import AddUp, Join, Share, SplitOff
from shardwright.transforms.context_parallel.split_tensor import Unwrap, Wrap

_ENTRY, _EXIT = "shardwright.entry", "shardwright.exit"  # keys of a node's metadata
_MAKE_WHOLE = frozenset(f"{function.__name__}Backward" for function in (Wrap, Join, AddUp))
_MAKE_PART = frozenset(f"{function.__name__}Backward" for function in (Unwrap, SplitOff, Share))


def entering(block: nn.Module, name: str, part: torch.Tensor) -> torch.Tensor:
    """Marks this rank's tokens as they go into a block."""
    if not torch.is_grad_enabled():
        return part
    if not part.requires_grad and part.is_floating_point() and any(each.requires_grad for each in block.parameters()):
        part = _Anchor.apply(part, part.new_empty(0).requires_grad_())
    if part.grad_fn is not None:
        _watch_backward_passes()
        part.grad_fn.metadata[_ENTRY] = name  # type: ignore[index]
    return part


def leaving(whole: torch.Tensor) -> torch.Tensor:
    """Marks a block's output that needs no joining. The proof has compared it."""
    if whole.grad_fn is None or not torch.is_grad_enabled():
        return whole
    view: Any = whole.view_as(whole)
    view.grad_fn.metadata[_EXIT] = True
    return view


class _Anchor(torch.autograd.Function):
    """Gives the input of the first block that trains a node to mark."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, _needs_gradient: torch.Tensor) -> torch.Tensor:
        return part.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, None


@cache
def _watch_backward_passes() -> None:
    before_every_backward(_refuse_escapes)


def _refuse_escapes(roots: list[Node]) -> None:
    if in_backward() or current_region() is not None:  # such a pass may begin at a part
        return
    waiting: list[tuple[Any, bool]] = [(root, True) for root in roots]
    seen = set(waiting)
    while waiting:
        node, is_whole = waiting.pop()
        name = node.name()
        if is_whole and _ENTRY in node.metadata:
            raise ShardwrightError(
                f"the loss uses a tensor from inside a block ({node.metadata[_ENTRY]}) that it does not return, and "
                "under context_parallel that tensor is of one rank's tokens only.",
                "Have the block return a value for each token, or put a forward hook on the block itself, and reduce "
                "that outside the blocks.",
            )
        if name in _MAKE_WHOLE or (is_whole and _EXIT in node.metadata):
            is_whole = False
        elif name in _MAKE_PART:
            is_whole = True
        for earlier, _ in node.next_functions:
            if earlier is not None and (earlier, is_whole) not in seen:
                seen.add((earlier, is_whole))
                waiting.append((earlier, is_whole))
