"""`original_keys=True`: the tensors of a transformers model under the keys of its published checkpoints.

transformers converts a state dict as a whole. Trials on the meta device find the smallest groups of tensors that
convert to the same by themselves, such as one layer's fused experts, and only one group is in memory at a time.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.pretrained import to_original_keys, unsaved_keys
from shardwright.checkpoint.export_layout import ExportLayout
from shardwright.checkpoint.fetching import Fetch
from shardwright.checkpoint.tensorfile import TensorType
from shardwright.errors import ShardwrightError

State = dict[str, torch.Tensor]


@dataclass(frozen=True)
class _Origin:
    type: TensorType
    keys: tuple[str, ...]  # of the tensors that it is made from
    is_renamed: bool  # it is the one tensor of `keys`, unchanged


def with_original_keys(
    model: nn.Module, layout: ExportLayout, types: dict[str, TensorType], fetch: Fetch
) -> tuple[ExportLayout, dict[str, TensorType], Fetch]:
    """Returns the last three arguments as they are after conversion. `model` need have no values."""
    convert, unsaved = partial(to_original_keys, model), unsaved_keys(model)
    hollow = {
        key: torch.empty(types[key].shape, dtype=types[key].dtype, device="meta")
        for key in layout.keys.values()
        if key not in unsaved
    }
    try:
        origins = _origins(convert, hollow, convert(dict(hollow)), 0)
    except ImportError as error:
        raise ShardwrightError("original_keys=True needs transformers 5.", "pip install -U transformers") from error

    @lru_cache(maxsize=1)
    def converted(keys: tuple[str, ...]) -> State:
        return convert({key: fetch(key) for key in keys})

    def fetch_original(name: str) -> torch.Tensor:
        origin = origins[name]
        return fetch(origin.keys[0]) if origin.is_renamed else converted(origin.keys)[name]

    params = set(layout.weights)
    weights = [name for name, origin in origins.items() if params.issuperset(origin.keys)]
    layout = replace(layout, keys={name: name for name in origins}, weights=weights)
    return layout, {name: origin.type for name, origin in origins.items()}, fetch_original


def _origins(convert: Callable[[State], State], state: State, result: State, depth: int) -> dict[str, _Origin]:
    """Finds where each tensor of `result` comes from. The keys of `state` agree in their first `depth` names."""
    keys, types = {id(value): key for key, value in state.items()}, _types(result)
    if all(id(value) in keys for value in result.values()):
        return {name: _Origin(types[name], (keys[id(value)],), is_renamed=True) for name, value in result.items()}
    children: dict[tuple[str, ...], State] = {}
    for key, value in state.items():
        children.setdefault(tuple(key.split(".")[: depth + 1]), {})[key] = value
    together = {name: _Origin(kind, tuple(state), is_renamed=False) for name, kind in types.items()}
    if len(state) == 1:
        return together
    try:
        results = [convert(dict(child)) for child in children.values()]
    except Exception:  # a conversion lacks one of its tensors, which each says in its own way
        return together
    apart = [item for each in results for item in _types(each).items()]
    if len(apart) != len(types) or dict(apart) != types:
        return together
    origins: dict[str, _Origin] = {}
    for child, each in zip(children.values(), results, strict=True):
        origins |= _origins(convert, child, each, depth + 1)
    return origins


def _types(state: State) -> dict[str, TensorType]:
    return {key: TensorType(tuple(value.shape), value.dtype) for key, value in state.items()}


def model_without_values(config_text: str) -> nn.Module:
    """Builds on the meta device the model that a checkpoint's config describes. It runs no code but transformers'."""
    name = json.loads(config_text)["architectures"][0]
    try:
        import transformers
    except ImportError as error:
        raise ShardwrightError("--original-keys needs transformers.", "pip install transformers") from error
    kind: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ShardwrightError(
            f"--original-keys needs the model's class, and transformers has no {name}.",
            "Build the model, load() the checkpoint into it, and call sw.export(model, path, original_keys=True).",
        )
    # A checkpoint is not trusted, and these could name kernels to download.
    settings = json.loads(config_text, object_hook=lambda d: {k: v for k, v in d.items() if "implementation" not in k})
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(settings))
