"""Writes a safetensors file one tensor at a time, which the safetensors package cannot."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from shardwright.log import dtype_text
from shardwright.nested import raw_bytes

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
        file.write(header)
        for name, tensor in zip(names, tensors, strict=True):
            file.write(raw_bytes(tensor.to(types[name].dtype).cpu()).numpy().data)
        file.flush()
        os.fsync(file.fileno())
    return header
