"""Opens what `weights=` names, without reading a tensor until a part of it is asked for."""

import json
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwright.errors import ShardwrightError, listing

_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]  # mapped, so that only the pages that are touched are read


def open_weights(source: str) -> dict[str, Stored]:
    path = Path(source).expanduser()
    stored: dict[str, Stored] = {}
    for file in _files(path if path.exists() else _download(source)):
        try:
            stored |= _safetensors(file) if _is_safetensors(file) else _torch_file(file)
        except ShardwrightError:
            raise
        except Exception as error:
            raise ShardwrightError(
                f"weights: {file} cannot be read ({error}).", "Copy or download it again."
            ) from error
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

    handle: Any = safe_open(file, "pt")
    keys = handle.keys()
    return {key: Stored(tuple(handle.get_slice(key).get_shape()), partial(handle.get_tensor, key)) for key in keys}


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
    return {key: Stored(tuple(tensor.shape), tensor.detach) for key, tensor in state.items()}
