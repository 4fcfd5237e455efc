"""Opens what `weights=` names, without reading a tensor until a part of it is asked for."""

import ctypes
import json
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwright.errors import ShardwrightError, listing

_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")


class Position(NamedTuple):
    """A byte in a file."""

    file: Path
    version: tuple[int, int]  # of the file when its header was read
    offset: int

    def after(self, nbytes: int) -> "Position":
        return Position(self.file, self.version, self.offset + nbytes)


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]  # mapped, so that only the pages that are touched are read
    computed: bool = True  # `read` builds the tensor in new memory, as when a library fuses several
    position: Position | None = None  # where the file holds the bytes of that tensor, in order


class Reader:
    """Reads parts of weights files for one thread, which keeps one file open at a time.

    Touching a mapping costs a page fault every few pages, and as much again to unmap it. Reading costs neither.
    """

    def __init__(self) -> None:
        self._stream: FileIO | None = None
        self._file: Path | None = None
        self._scratch: torch.Tensor | None = None

    def read_into(self, target: torch.Tensor, position: Position, dtype: torch.dtype) -> None:
        """Fills a contiguous host tensor with the values of `dtype` that start at the position."""
        if dtype == target.dtype:
            self._read(target.data_ptr(), target.nbytes, position)
            return
        nbytes = target.numel() * dtype.itemsize
        if self._scratch is None or self._scratch.nbytes < nbytes:
            self._scratch = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self._read(self._scratch.data_ptr(), nbytes, position)
        target.copy_(self._scratch[:nbytes].view(dtype).view(target.shape))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = self._file = None

    def _read(self, address: int, nbytes: int, position: Position) -> None:
        rest = memoryview((ctypes.c_char * nbytes).from_address(address))
        try:
            stream = self._open(position)
            stream.seek(position.offset)
            while rest.nbytes:
                if not (count := stream.readinto(rest)):
                    raise OSError("it was cut short while it was being read")
                rest = rest[count:]
        except OSError as error:
            raise _unreadable(position.file, error) from error

    def _open(self, position: Position) -> FileIO:
        if self._stream is None or self._file is not position.file:
            self.close()
            self._stream = FileIO(position.file)
            if _version(self._stream) != position.version:
                raise ShardwrightError(
                    f"weights: {position.file} changed while it was being read.", "Let whatever writes it finish first."
                )
            self._file = position.file
        return self._stream


def _version(stream: FileIO) -> tuple[int, int]:
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns


def _unreadable(file: Path, error: Exception) -> ShardwrightError:
    return ShardwrightError(f"weights: {file} cannot be read ({error}).", "Copy or download it again.")


def open_weights(source: str) -> dict[str, Stored]:
    path = Path(source).expanduser()
    stored: dict[str, Stored] = {}
    for file in _files(path if path.exists() else _download(source)):
        try:
            stored |= _safetensors(file) if _is_safetensors(file) else _torch_file(file)
        except ShardwrightError:
            raise
        except Exception as error:
            raise _unreadable(file, error) from error
    return stored


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        known = [path / (name + index) for name in _NAMES for index in (".index.json", "")]
        found = [file for file in known if file.exists()][:1] or sorted(path.glob("*.safetensors.index.json"))[:1]
        if not (found := found or sorted(path.glob("*.safetensors"))):
            raise ShardwrightError(f"weights: {path} holds no safetensors file and no {_NAMES[-1]}.", "Name the file.")
        return _files(found[0]) if len(found) == 1 else found
    if not path.name.endswith(".json"):
        return [path]
    try:
        return [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ShardwrightError(f"weights: {path} is not an index with a weight_map ({error!r}).") from error


def _download(name: str) -> Path:
    why = ""
    if name.count("/") <= 1 and not name.startswith((".", "/", "~")) and not name.endswith(("safetensors", ".pt")):
        try:
            from huggingface_hub import snapshot_download

            for patterns in (["model*.safetensors*", "diffusion_pytorch_model*.safetensors*"], ["pytorch_model*.bin*"]):
                folder = Path(snapshot_download(name, allow_patterns=patterns))
                if any(any(folder.glob(pattern)) for pattern in patterns):
                    return folder
            why = ", and that repository on the hub holds no weights"
        except Exception as error:
            why = f", and the hub did not supply it ({type(error).__name__})"
    raise ShardwrightError(f"weights={name!r} is not a file or a folder{why}.", "Check the path or the name.")


def _is_safetensors(file: Path) -> bool:
    with file.open("rb") as stream:
        return file.suffix == ".safetensors" or stream.read(9)[8:] == b"{"


def _safetensors(file: Path) -> dict[str, Stored]:
    from safetensors import safe_open

    handle: Any = safe_open(file, "pt")  # checks the header, but does not tell where a tensor lies
    with FileIO(file) as stream, BufferedReader(stream) as buffered:
        length = int.from_bytes(buffered.read(8), "little")
        header, data = json.loads(buffered.read(length)), Position(file, _version(stream), 8 + length)
    header.pop("__metadata__", None)
    return {
        key: Stored(
            shape=tuple(entry["shape"]),
            read=partial(handle.get_tensor, key),
            computed=False,
            position=data.after(entry["data_offsets"][0]) if sys.byteorder == "little" else None,
        )
        for key, entry in sorted(header.items())
    }


def _torch_file(file: Path) -> dict[str, Stored]:
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"PK"
    try:
        state = torch.load(file, "cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        raise ShardwrightError(
            f"weights: {file} holds more than tensors, and opening it could run code.",
            "Save the state dict alone, or as safetensors.",
        ) from error
    for wrapper in ("state_dict", "model_state_dict", "model", "module"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        found = listing(state) if isinstance(state, Mapping) else type(state).__name__
        raise ShardwrightError(f"weights: {file} is not a state dict: it holds {found}.", "Save model.state_dict().")
    return {key: Stored(tuple(tensor.shape), tensor.detach, computed=False) for key, tensor in state.items()}
