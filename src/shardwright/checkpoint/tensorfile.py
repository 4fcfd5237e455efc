"""Writes a safetensors file one tensor at a time, which the safetensors package cannot."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from shardwright.log import dtype_text
from shardwright.nested import raw_bytes

Layout = tuple[tuple[int, ...], torch.dtype]
_CODES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Written:
    size: int
    header: tuple[int, int]  # its length and CRC-32
    tensors: dict[str, tuple[int, int]]  # each one's offset in the file and CRC-32


def size_of(layout: Layout) -> int:
    return torch.Size(layout[0]).numel() * layout[1].itemsize


def in_file_order(layouts: Mapping[str, Layout]) -> list[str]:
    """Widest first, so that every tensor is aligned."""
    return sorted(layouts, key=lambda name: -layouts[name][1].itemsize)


def write_tensors(
    path: Path, layouts: Mapping[str, Layout], tensors: Iterable[torch.Tensor], checksums: bool = True
) -> Written:
    """`tensors` come in `in_file_order`. The file is on the disk when this returns."""
    names, end = in_file_order(layouts), 0
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for name in names:
        (shape, dtype), size = layouts[name], size_of(layouts[name])
        code = _CODES.get(dtype_text(dtype))
        entries[name] = {"dtype": code or "U8", "shape": shape if code else [size], "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header, places = len(text).to_bytes(8, "little") + text, {}
    with path.open("wb") as file:
        file.write(header)
        for name, tensor in zip(names, tensors, strict=True):
            data = raw_bytes(tensor.to(layouts[name][1]).cpu()).numpy().data
            places[name] = file.tell(), zlib.crc32(data) if checksums else 0
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return Written(len(header) + end, (len(header), zlib.crc32(header)), places)
