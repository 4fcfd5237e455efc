"""Writes a safetensors file one tensor at a time, which the safetensors package cannot."""

import ctypes
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from shardwright.log import dtype_text
from shardwright.nested import raw_bytes

_WRITEBACK = 1 << 23  # bytes, after each of which the disk is told to start
_SYNC_FILE_RANGE_WRITE = 2
_CODES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def in_file_order(types: Mapping[str, TensorType]) -> list[str]:
    """Returns the names, widest dtype first, so that every tensor is aligned."""
    return sorted(types, key=lambda name: -types[name].dtype.itemsize)


def write_tensors(path: Path, types: Mapping[str, TensorType], tensors: Iterable[torch.Tensor]) -> bytes:
    """Writes the tensors, which come `in_file_order`, and returns the header once the file is on the disk."""
    names, end = in_file_order(types), 0
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for name in names:
        (shape, dtype), size = types[name], types[name].nbytes
        code = _CODES.get(dtype_text(dtype))
        entries[name] = {"dtype": code or "U8", "shape": shape if code else [size], "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    with path.open("wb") as file:
        waiting = file.write(header)
        for name, tensor in zip(names, tensors, strict=True):
            data = raw_bytes(tensor.to(types[name].dtype).cpu()).numpy().data
            for start in range(0, len(data), _WRITEBACK):
                waiting += file.write(data[start : start + _WRITEBACK])
                if waiting >= _WRITEBACK:
                    _start_writeback(file.fileno())
                    waiting = 0
        file.flush()
        os.fsync(file.fileno())
    return header


def _start_writeback(descriptor: int) -> None:
    """Has the disk work while the next bytes are copied, so that `fsync` has little left. That reports any failure."""
    if sys.platform == "linux":
        everything = ctypes.c_int64(0), ctypes.c_int64(0)
        _libc().sync_file_range(descriptor, *everything, _SYNC_FILE_RANGE_WRITE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
