"""The backward half of `gather(grad=True)`.

Every rank's loss may depend on every rank's rows, so a row's gradient is the sum of what the ranks computed for it.
The engine then divides by the number of ranks, which gives the gradient of the ranks' mean loss. Ranks that
share a batch have one loss, so the sum is over the data ranks, and each of them gets it whole.

That sum is a collective, and autograd would skip it on a rank whose loss does not use the gathered value. So a gather
is *pending* until a backward pass has gone through it. While any is, `backward()` first asks which of them the other
ranks' losses use, and adds those to its own roots.
"""

import functools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardwright._compat.autograd import in_backward
from shardwright._compat.backward_roots import Root, extend_backward
from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import current_world

_PLACE = "backward() after gather(grad=True)"
_DROPPED, _HELD, _USED = range(3)  # what a rank has done with a gather's result; the ranks take the greatest


@dataclass(frozen=True, kw_only=True)
class GatheredRows:
    """One gathered tensor that gradients flow through."""

    local: Any  # what this rank passed, which is not a tensor if it had no rows
    joined: torch.Tensor  # detached
    start: int  # of this rank's rows in `joined`


class _Token:
    """Lives as long as the graph of a gather's result."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _Pending:
    mesh: Mesh
    anchor: torch.Tensor  # an empty output of the gather's node, by which a pass can be led through it
    token: "weakref.ref[_Token]"


_pending: list[_Pending] = []  # the same gathers, in the same order, on every rank
_crossing = False


def pass_crosses_ranks() -> bool:
    """Whether the running backward pass brings this rank gradients of other ranks' losses."""
    return _crossing


def connect(leaves: list[GatheredRows], mesh: Mesh) -> list[torch.Tensor]:
    """Returns the joined tensors, connected to the graph of this rank's rows. Every rank calls it."""
    _extend_backward_once()
    # With this input the node exists also on a rank whose own rows need no gradient.
    stand_in = torch.empty(0, device=leaves[0].joined.device, requires_grad=True)
    anchor, *joined = _Gather.apply(leaves, mesh, stand_in, *(leaf.local for leaf in leaves))
    if in_backward():  # activation checkpointing is repeating a forward, on every rank
        return joined
    _agree(set(), retain_graph=True)
    # The anchor keeps the gather's node alive, so nodes of their own show whether the script still holds the result.
    token, results = _Token(), [tensor.clone() for tensor in joined]
    for result in results:
        result.grad_fn.metadata["shardwright.gather"] = token
    _pending.append(_Pending(mesh=mesh, anchor=anchor, token=weakref.ref(token)))
    return results


class _Gather(torch.autograd.Function):
    """One node for all tensors of a call, so that every rank sums them all, and in one order."""

    @staticmethod
    def forward(ctx: Any, leaves: list[GatheredRows], mesh: Mesh, stand_in: torch.Tensor, *local: Any) -> Any:
        ctx.mesh = mesh
        ctx.starts = [leaf.start for leaf in leaves]
        ctx.shapes = [rows.shape if getattr(rows, "requires_grad", False) else None for rows in local]
        return stand_in.new_empty(0), *(leaf.joined.detach() for leaf in leaves)

    @staticmethod
    def backward(ctx: Any, _anchor: torch.Tensor, *gradients: torch.Tensor) -> Any:
        totals = [_SumOverRanks.apply(gradient, ctx.mesh) for gradient in gradients]
        return None, None, None, *map(_own_rows, totals, ctx.starts, ctx.shapes)


def _own_rows(total: torch.Tensor, start: int, shape: torch.Size | None) -> torch.Tensor | None:
    if shape is None:
        return None
    # With no rows the gradient is empty but not None, since the engine waits for this rank's parameters too.
    return total[start : start + (shape[0] if shape else 1)].reshape(shape)


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce in float32 or wider, which `create_graph=True` can differentiate."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, mesh: Mesh) -> torch.Tensor:
        ctx.mesh = mesh
        wide = torch.promote_types(tensor.dtype, torch.float32)
        total = tensor.to(wide, memory_format=torch.contiguous_format, copy=True)
        if total.numel() and total.is_cpu:
            if mesh.batch.rank:  # the control channel has no subgroups, and a batch group's loss counts once
                total.zero_()
            dist.all_reduce(total, group=mesh.control.group)
        elif total.numel():
            dist.all_reduce(total, group=mesh.data.group)
        return total.to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return _SumOverRanks.apply(gradients[0], ctx.mesh), None


@functools.cache
def _extend_backward_once() -> None:
    extend_backward(_through_pending)


@contextmanager
def _through_pending(roots: Sequence[Root], retain_graph: bool) -> Iterator[list[torch.Tensor]]:
    """Surrounds a backward pass, and yields the anchors of the gathers that only other ranks' losses use."""
    global _crossing
    if not _pending or in_backward():
        yield []
        return
    mine = _reached_from(roots)
    used = _agree(mine, retain_graph)
    _crossing = bool(used)
    try:
        yield [gather.anchor for gather in used if gather not in mine]
    finally:
        _crossing = False


def _reached_from(roots: Sequence[Root]) -> set[_Pending]:
    """Searches breadth first, since a gather lies near the loss and above the model."""
    wanted = {gather.anchor.grad_fn: gather for gather in _pending if gather.token() is not None}
    queue = deque(root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots)
    seen = set()
    reached: set[_Pending] = set()
    while queue and len(reached) < len(wanted):
        node = queue.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            queue.extend(child for child, _ in node.next_functions)
            if node in wanted:
                reached.add(wanted[node])
    return reached


def _agree(reached: set[_Pending], retain_graph: bool) -> list[_Pending]:
    """Returns the gathers that any rank has reached, and forgets those that no later pass can go through."""
    _pending[:] = [gather for gather in _pending if gather.mesh.world is current_world()]
    if not _pending:
        return []
    control = _pending[0].mesh.control
    mine = [_USED if gather in reached else _DROPPED if gather.token() is None else _HELD for gather in _pending]
    hint = "Every rank must call backward(). For a value that no loss uses, pass grad=False."
    low, high = control.barrier(_PLACE, digest(mine), hint=hint)
    states = dict(zip(_pending, mine if low == high else control.all_max(mine), strict=True))
    _pending[:] = [gather for gather, state in states.items() if state == _HELD or (state == _USED and retain_graph)]
    return [gather for gather, state in states.items() if state == _USED]
