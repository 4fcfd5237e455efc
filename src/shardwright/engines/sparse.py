"""Averages sparse gradients. NCCL takes no sparse info, so the ranks gather each other's indices and values."""

import torch
import torch.distributed as dist

from shardwright.distributed.mesh import Mesh
from shardwright.engines.full_tensors import average

_DENSE = -1  # in place of a count of rows


def no_rows(table: torch.Tensor) -> torch.Tensor:
    """A sparse gradient of zeros, laid out as an embedding's."""
    indices, values = table.new_empty(1, 0, dtype=torch.long), table.new_empty(0, *table.shape[1:])
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)


def sparse_mean(gradient: torch.Tensor, mesh: Mesh) -> torch.Tensor:
    """The mean over ranks. As in one process, it is dense if any rank's gradient is, as a tied table's can be."""
    if mesh.loss.size == 1:
        return gradient
    own = gradient.coalesce() if gradient.is_sparse else gradient
    count = torch.full((1,), len(own.values()) if own.is_sparse else _DENSE, device=own.device)
    counts = _gather_rows(count, [1] * mesh.loss.size, mesh).tolist()
    if _DENSE in counts:
        dense = own.to_dense()
        average([dense], mesh)
        return dense
    if not any(counts):
        return own
    indices = _gather_rows(own.indices().T, counts, mesh).T
    values = _gather_rows(own.values() / mesh.loss.size, counts, mesh)
    return torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False).coalesce()


def _gather_rows(rows: torch.Tensor, counts: list[int], mesh: Mesh) -> torch.Tensor:
    """Every rank's rows, joined. They travel padded to one length."""
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group=mesh.loss.group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
