"""Finds the tensors whose values differ between ranks, by checksums of every byte."""

import hashlib

import torch

from shardwright.distributed.control import ControlChannel, digest
from shardwright.nested import raw_bytes

# The bytes are laid out as a table of 64-bit words, whose rows and columns are summed. The width is
# prime, so that moving a matrix's rows about changes the sums. A slab stays in cache for both sums.
_WIDTH, _SLAB = 1021, 64


def fingerprint(tensor: torch.Tensor) -> int:
    """Returns a checksum of the tensor's bytes, which is 0 only for a meta tensor."""
    if tensor.is_meta:
        return 0
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return digest((fingerprint(sparse.indices()), fingerprint(sparse.values())))
    data = raw_bytes(tensor.int_repr() if tensor.is_quantized else tensor)
    in_table = len(data) - len(data) % (8 * _WIDTH)
    pieces = [data[in_table:]]
    if in_table:
        table = (
            (data[:in_table].clone() if data.storage_offset() % 8 else data[:in_table])
            .view(torch.int64)
            .view(-1, _WIDTH)
        )
        pieces += [sums.view(torch.uint8) for sums in _sums(table)]
    summary = torch.cat(pieces).cpu().numpy()
    return int.from_bytes(hashlib.blake2b(summary.data, digest_size=7).digest(), "little") + 1


def _sums(table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not table.is_cpu:
        return table.sum(0), table.sum(1)
    words = torch.from_dlpack(table).numpy()  # its own `numpy()` would keep FSDP from ever freeing the storage
    slabs = range(0, len(table), _SLAB)
    columns, rows = torch.zeros(_WIDTH, dtype=torch.int64, device="cpu"), table.new_empty(len(table))
    column_sums, row_sums = columns.numpy(), rows.numpy()
    for start in slabs:
        slab = words[start : start + _SLAB]
        column_sums += slab.sum(0)
        slab.sum(1, out=row_sums[start : start + _SLAB])
    return columns, rows


def compare(prints: list[int], control: ControlChannel) -> tuple[list[int], list[bool]]:
    """Returns rank 0's fingerprints, and for each whether some rank has another."""
    low, high = control.barrier("prepare()", digest(prints))
    if low == high:
        return prints, [False] * len(prints)
    first = control.broadcast(prints)
    return first, list(map(bool, control.all_max([int(a != b) for a, b in zip(prints, first, strict=True)])))
