"""Matches a weights file's keys to a model's tensors."""

import copy
import functools
import re
from typing import Any

import torch
from torch import nn

from shardwright._compat.layers import COMPILED_CHILD
from shardwright._compat.pretrained import (
    obsolete_key_patterns,
)
from shardwright.errors import ShardwrightError, listing
from shardwright.loading.files import Stored
from shardwright.planning.plan import ModelPlan
from shardwright.planning.tensor_info import TensorInfo

_ADAPTER = re.compile(r"(^|\.)(lora_\w+|ia3_l|prompt_encoder)\.")
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")


def match_keys(model: ModelPlan, stored: dict[str, Stored], source: str) -> dict[TensorInfo, Stored]:
    root = model.survey.root
    base, prefix = _without_adapters(root)
    spelled = {t: [_WRAPPED.sub("", key).removeprefix(prefix) for key in t.fqns] for t in model.tensors}
    shapes = {key: info.shape for info, keys in spelled.items() for key in keys}
    for wrapper in ("module.", f"{COMPILED_CHILD}."):
        if all(key.startswith(wrapper) and key not in shapes for key in stored):
            stored = {key.removeprefix(wrapper): value for key, value in stored.items()}
    if any(kind.__name__ == "PreTrainedModel" for kind in type(base).__mro__):
        stored = _as_transformers_loads(base, stored, shapes)

    matched, missing, misshapen = {}, [], []
    any_meta = any(info.tensor.is_meta for info in model.tensors)
    for info, keys in spelled.items():
        key = next((key for key in (*info.fqns, *keys) if key in stored), None)
        if key is not None:
            matched[info] = stored[key]
            if stored[key].shape != tuple(info.shape):
                misshapen.append(f"{key} ({stored[key].shape} in the file, {tuple(info.shape)} in the model)")
        elif keys and not _ADAPTER.search(info.fqn):
            # A part that was added to a meta model, and has values, needs none from the file.
            unloaded = info.tensor.is_meta or (not any_meta and not info.hidden)
            if unloaded and not info.fqn.endswith("num_batches_tracked"):
                missing.append(keys[0])
    known = {key for info in model.tensors for key in (*info.fqns, info.fqn)} | shapes.keys()
    extra = [key for key in stored if key not in known and not _is_obsolete(base, key)]
    if missing or extra or misshapen:
        problems = {"Missing from the file": missing, "Not in the model": extra, "Of another shape": misshapen}
        raise ShardwrightError(
            f"weights={source!r} does not match the model.",
            *(f"{what}: {listing(keys, 20)}." for what, keys in problems.items() if keys),
            "Build the model from the config that these weights were saved with.",
        )
    return matched


def _without_adapters(root: nn.Module) -> tuple[nn.Module, str]:
    if not callable(getattr(type(root), "get_base_model", None)):
        return root, ""
    base = root.get_base_model()  # type: ignore[operator]
    return base, next(key + "." for key, module in root.named_modules() if module is base)


def _is_obsolete(model: nn.Module, key: str) -> bool:
    """Keys that older versions of a transformers model saved, and that `from_pretrained` passes over too."""
    if not hasattr(model, "base_model_prefix"):
        return False
    return any(
        re.search(p, key) for p in (*obsolete_key_patterns(model), r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
    )


def _as_transformers_loads(model: Any, stored: dict[str, Stored], shapes: dict[str, torch.Size]) -> dict[str, Stored]:
    import transformers

    if transformers.__version__.startswith("4."):  # there, keys differ by the base model's prefix alone
        prefixed = {key: f"{model.base_model_prefix}.{key}" for key in stored}
        return {prefixed[key] if prefixed[key] in shapes else key: value for key, value in stored.items()}

    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    result: dict[str, Stored] = {}
    merges: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, shapes)
        if target not in shapes:
            result[key] = stored[key]
        elif pattern is None:
            result[target] = stored[key]
        else:
            merges.setdefault(target, []).append((key, pattern))

    def convert(target: str, meta: bool) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(by_pattern[merges[target][0][1]])
        for key, pattern in merges[target]:
            value = torch.empty(stored[key].shape, device="meta") if meta else stored[key].read()
            converter.add_tensor(target, key, pattern, value)
        made = converter.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def read(target: str, name: str) -> torch.Tensor:
        return convert(target, False)[name]

    for target in merges:
        for name, value in convert(target, True).items():
            result[name] = Stored(tuple(value.shape), functools.partial(read, target, name))
    return result
