"""Averages sparse gradients. NCCL takes no sparse tensor, so the ranks gather each other's indices and values."""

import torch
import torch.distributed as dist
from torch import nn

from shardwright.engines.whole import average
from shardwright.planning.plan import TensorPlan
from shardwright.runtime.world import World

_DENSE = -1  # in place of a count of rows


def is_sparse_table(tensor: TensorPlan) -> bool:
    return any(isinstance(home, (nn.Embedding, nn.EmbeddingBag)) and home.sparse for home, _ in tensor.found.homes)


def no_rows(table: torch.Tensor) -> torch.Tensor:
    """A sparse gradient of zeros, laid out as an embedding's."""
    indices, values = table.new_empty(1, 0, dtype=torch.long), table.new_empty(0, *table.shape[1:])
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)


def sparse_mean(gradient: torch.Tensor, here: World) -> torch.Tensor:
    """The mean over ranks. As in one process, it is dense if any rank's gradient is, as a tied table's can be."""
    if here.size == 1:
        return gradient
    own = gradient.coalesce() if gradient.is_sparse else gradient
    count = torch.full((1,), len(own.values()) if own.is_sparse else _DENSE, device=own.device)
    counts = _gather_rows(count, [1] * here.size, here).tolist()
    if _DENSE in counts:
        dense = own.to_dense()
        average([dense], here)
        return dense
    if not any(counts):
        return own
    indices = _gather_rows(own.indices().T, counts, here).T
    values = _gather_rows(own.values() / here.size, counts, here)
    return torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False).coalesce()


def _gather_rows(rows: torch.Tensor, counts: list[int], here: World) -> torch.Tensor:
    """Every rank's rows, joined. They travel padded to one length."""
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group=here.group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
