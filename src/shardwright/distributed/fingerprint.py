"""Checksums of every byte of a tensor, by which ranks compare their values."""

import hashlib

import numpy
import torch
from torch.utils.dlpack import to_dlpack

from shardwright.distributed.control import digest
from shardwright.nested import raw_bytes

# The bytes are laid out as a table of 64-bit words, whose rows and columns are summed. The width is
# prime, so that moving a matrix's rows about changes the sums. A slab stays in cache for both sums.
_WIDTH, _SLAB = 1021, 128
_SAMPLED = 2**18  # about as many of a large tensor's values are projected
_FREQUENCIES = (0.37, 1.13, 1.93, 2.71)


def fingerprint(tensor: torch.Tensor) -> int:
    """Returns a checksum of the tensor's bytes, which is 0 only for a meta tensor."""
    if tensor.is_meta:
        return 0
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return digest((fingerprint(sparse.indices()), fingerprint(sparse.values())))
    data = raw_bytes(tensor.int_repr() if tensor.is_quantized else tensor)
    in_table = data.numel() - data.numel() % (8 * _WIDTH)
    summary = _summary_on_host(data, in_table) if data.is_cpu else _summary_on_device(data, in_table)
    return int.from_bytes(hashlib.blake2b(summary, digest_size=7).digest(), "little") + 1


def project(tensor: torch.Tensor) -> tuple[tuple[float, ...], float]:
    """Returns projections on a few fixed directions, which rounding hardly moves, and the projected values' norm."""
    stride = (tensor.numel() // _SAMPLED) | 1
    values = tensor.detach().flatten()[::stride].cpu().double().nan_to_num(0.0, 1e30, -1e30)
    positions = torch.arange(len(values), dtype=torch.float64, device="cpu")
    projections = torch.outer(values.new_tensor(_FREQUENCIES), positions).cos() @ values
    return tuple(projections.tolist()), float(values.norm())


def _summary_on_host(data: torch.Tensor, in_table: int) -> bytes:
    """Returns the bytes that lie beyond the table, then the sums of its columns, then those of its rows."""
    flat = torch.from_dlpack(to_dlpack(data)).numpy()  # its own `numpy()` would keep FSDP from freeing the storage
    if not in_table:
        return flat.tobytes()
    table = flat[:in_table].view(numpy.int64).reshape(-1, _WIDTH)
    columns, rows = numpy.zeros(_WIDTH, numpy.int64), numpy.empty(len(table), numpy.int64)
    for start in range(0, len(table), _SLAB):
        slab = table[start : start + _SLAB]
        columns += numpy.add.reduce(slab, 0)
        numpy.add.reduce(slab, 1, out=rows[start : start + _SLAB])
    return flat[in_table:].tobytes() + columns.tobytes() + rows.tobytes()


def _summary_on_device(data: torch.Tensor, in_table: int) -> bytes:
    """Returns the same bytes, and brings only those to the host."""
    pieces = [data[in_table:]]
    if in_table:
        aligned = data[:in_table].clone() if data.storage_offset() % 8 else data[:in_table]
        table = aligned.view(torch.int64).view(-1, _WIDTH)
        pieces += [table.sum(dim).view(torch.uint8) for dim in (0, 1)]
    return torch.cat(pieces).cpu().numpy().tobytes()
