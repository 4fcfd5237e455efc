"""One rank's data file: a safetensors file of its chunks, which ends with their index.

The *index* has a row of fixed size for each tensor of the manifest, so a reader finds a chunk without parsing the
others' records. Further rows serve the rank's *own* tensors, such as its random state, which the manifest does not
list: first their *directory*, and then the tensors that it names.
"""

import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwright.checkpoint import folder
from shardwright.checkpoint.tensorfile import TensorType, in_file_order, write_tensors
from shardwright.log import dtype_text
from shardwright.nested import raw_bytes

DIRECTORY, _INDEX = "directory.json", "index"
_ROW = struct.Struct("<QQI")


class Row(NamedTuple):
    """Where a chunk lies in its file."""

    offset: int  # from the end of the header
    nbytes: int
    crc32: int


def json_tensor(value: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def checksum_seed(file: Path, name: str) -> int:
    """Returns what a chunk's CRC-32 starts from, so that a sound file of another rank or save does not pass."""
    return zlib.crc32(json.dumps([file.parent.name, file.name, name]).encode())


def write(file: Path, listed: Sequence[str], chunks: dict[str, torch.Tensor], own: Sequence[str]) -> dict[str, Any]:
    """Writes the chunks, and returns the manifest's record of the file. `listed` names the manifest's tensors."""
    directory = {name: [dtype_text(chunks[name].dtype), chunks[name].shape] for name in own}
    chunks = {**chunks, DIRECTORY: json_tensor(directory)}
    numbers = {name: number for number, name in enumerate((*listed, DIRECTORY, *own))}
    types = {name: TensorType(tuple(chunk.shape), chunk.dtype) for name, chunk in chunks.items()}
    order, index = in_file_order(types), bytearray(len(numbers) * _ROW.size)

    def contents() -> Iterator[torch.Tensor]:
        offset = 0
        for name in order:
            chunk = chunks[name].cpu().contiguous()
            crc32 = zlib.crc32(raw_bytes(chunk).numpy().data, checksum_seed(file, name))
            _ROW.pack_into(index, numbers[name] * _ROW.size, offset, chunk.nbytes, crc32)
            offset += chunk.nbytes
            yield chunk
        yield torch.frombuffer(index, dtype=torch.uint8)

    header = write_tensors(file, {**types, _INDEX: TensorType((len(index),), torch.uint8)}, contents())
    return {
        "size": len(header) + sum(kind.nbytes for kind in types.values()) + len(index),
        "header": [len(header), zlib.crc32(header)],
        "index": [len(index), zlib.crc32(index)],
    }


def read_row(file: Path, record: dict[str, Any], number: int) -> Row:
    """Reads one row of the index. `record` is the manifest's record of the file."""
    with file.open("rb", buffering=0) as stream:
        stream.seek(record["size"] - record["index"][0] + number * _ROW.size)
        row = stream.read(_ROW.size)
    if len(row) < _ROW.size:
        raise folder.damaged(file, "is corrupted in its index")
    return Row(*_ROW.unpack(row))
