"""Computes a record's result and its gradients, a chunk of rows at a time. Nothing here waits for the device."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from shardwright.errors import ShardwrightError
from shardwright.transforms.chunked_loss.record import Node, Operation, evaluate, leaves_of, nodes_of, with_tensors

_CHUNKS = 8
_LARGEST_CHUNK = 1 << 27  # logits, so 512 MiB in fp32

Gradients = list[torch.Tensor | None]


class Rows(Protocol):
    """Rows that ranks with the same batch divide among them."""

    def split(self, whole: torch.Tensor, dim: int) -> torch.Tensor: ...
    def join(self, part: torch.Tensor, dim: int) -> torch.Tensor: ...
    def add_up(self, part: torch.Tensor) -> torch.Tensor: ...


class Splitting(Protocol):
    """A model's context parallelism."""

    has_split: bool  # a block has run on a part of the sequence since this was last cleared

    def divide(self, count: int) -> Rows | None: ...


def each_row(node: Node, width: int, splitting: Splitting | None) -> torch.Tensor:
    """Returns the record's result, which is small for each row. The backward pass computes the logits again."""
    return _run(node, width, splitting, summed=False)


def sum_of_rows(node: Node, width: int, splitting: Splitting | None) -> torch.Tensor:
    """Returns the sum of the record's result, in at least fp32.

    A sum's gradients are known but for one factor, so they are computed at once, and no logit is computed twice. That
    is not so in fp16, where the factor holds the loss scale that keeps them from vanishing.
    """
    return _run(node, width, splitting, summed=True)


def _run(node: Node, width: int, splitting: Splitting | None, summed: bool) -> torch.Tensor:
    leaves = leaves_of(node)
    tensors = [_as_matrix(leaf.tensor) if leaf.has_rows else leaf.tensor for leaf in leaves]
    in_fp16 = any(
        each.in_fp16 if isinstance(each, Operation) else each.tensor.dtype == torch.float16 for each in nodes_of(node)
    )
    count = next(len(tensor) for leaf, tensor in zip(leaves, tensors, strict=True) if leaf.has_rows)
    rows = splitting.divide(count) if splitting else None
    if rows:
        tensors = [rows.split(each, 0) if leaf.has_rows else each for leaf, each in zip(leaves, tensors, strict=True)]
    job = _Job(node, tensors, width, summed)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    result = _InChunks.apply(job, needs_grad and summed and not in_fp16, *tensors)
    if rows is None:
        return result
    return rows.add_up(result) if summed else rows.join(result, 0)


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Job:
    """A record without its tensors, which autograd keeps, and the chunks that it is computed in."""

    def __init__(self, node: Node, tensors: Sequence[torch.Tensor], width: int, summed: bool) -> None:
        self.node = with_tensors(node, dict.fromkeys(leaves_of(node), torch.empty(0, device="meta")))
        self.leaves, self.summed = leaves_of(self.node), summed
        hidden = next(tensor for leaf, tensor in zip(self.leaves, tensors, strict=True) if leaf.has_rows)
        self.device_type, (self.rows, features) = hidden.device.type, hidden.shape
        # Each chunk adds to the head's whole gradient, and one that is much smaller than that would save nothing.
        wanted = max(math.ceil(self.rows / _CHUNKS), features // 4)
        self.chunk_rows = max(1, min(wanted, math.ceil(self.rows / 2), _LARGEST_CHUNK // width))

    def chunks(self) -> Iterator[slice]:
        for start in range(0, max(self.rows, 1), self.chunk_rows):
            yield slice(start, start + self.chunk_rows)

    def inputs(self, tensors: Sequence[torch.Tensor], rows: slice) -> list[torch.Tensor]:
        pairs = zip(self.leaves, tensors, strict=True)
        return [tensor.detach()[rows] if leaf.has_rows else tensor.detach() for leaf, tensor in pairs]

    def compute(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        result = evaluate(self.node, dict(zip(self.leaves, inputs, strict=True)))
        return result.sum(dtype=_wide(result.dtype)) if self.summed else result

    def join(self, results: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(results).sum() if self.summed else torch.cat(results)

    def differentiate(
        self, tensors: Sequence[torch.Tensor], needed: Sequence[bool], upstream: torch.Tensor | None
    ) -> tuple[torch.Tensor, Gradients]:
        """Returns the result, and the gradients in at least fp32."""
        results: list[torch.Tensor] = []
        totals: Gradients = [None] * len(tensors)
        # A chunk's graph is used at once, so the hooks of checkpointing or offloading must not take its tensors.
        own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        with own_hooks, torch.autocast(self.device_type, enabled=False):
            for rows in self.chunks():
                share = upstream if upstream is None or self.summed else upstream[rows]
                results.append(self._add_chunk(tensors, needed, rows, share, totals))
        return self.join(results), totals

    def _add_chunk(
        self,
        tensors: Sequence[torch.Tensor],
        needed: Sequence[bool],
        rows: slice,
        upstream: torch.Tensor | None,
        totals: Gradients,
    ) -> torch.Tensor:
        inputs = self.inputs(tensors, rows)
        wanted = {index: inputs[index].requires_grad_() for index in range(len(inputs)) if needed[index]}
        with torch.enable_grad():
            result = self.compute(inputs)
        if not result.requires_grad:
            return result
        gradients = torch.autograd.grad(result, list(wanted.values()), upstream, allow_unused=True)
        for index, gradient in zip(wanted, gradients, strict=True):
            if gradient is None:
                continue
            if (total := totals[index]) is None:
                total = totals[index] = gradient.new_zeros(tensors[index].shape, dtype=_wide(gradient.dtype))
            (total[rows] if self.leaves[index].has_rows else total).add_(gradient)
        return result.detach()


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, at_once: bool, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.job, ctx.gradients = job, None
        ctx.save_for_backward(*tensors)
        if not at_once:
            return job.join([job.compute(job.inputs(tensors, rows)) for rows in job.chunks()])
        result, ctx.gradients = job.differentiate(tensors, ctx.needs_input_grad[2:], None)
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise ShardwrightError(
                "chunked_loss keeps no logits, so its loss cannot be differentiated twice (create_graph=True).",
                "Leave chunked_loss out.",
            )
        gradients, ctx.gradients = ctx.gradients, None  # so that a second pass computes its own
        if gradients is None:
            _, gradients = ctx.job.differentiate(ctx.saved_tensors, ctx.needs_input_grad[2:], upstream[0])
        else:
            gradients = [each if each is None else each.mul_(upstream[0].to(each.device)) for each in gradients]
        return None, None, *gradients
