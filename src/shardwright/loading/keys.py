"""Matches a weights file's keys to a model's tensors."""

import copy
import functools
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwright._compat.layers import COMPILED_CHILD
from shardwright._compat.pretrained import obsolete_key_patterns
from shardwright.errors import ShardwrightError, listing
from shardwright.loading.files import Stored
from shardwright.loading.fresh import Fresh
from shardwright.loading.heads import Anatomy, is_transformers_model
from shardwright.loading.names import Names
from shardwright.paths import ancestors, display_path, join
from shardwright.planning.plan import ModelPlan
from shardwright.planning.tensor_info import TensorInfo

_ADAPTER = re.compile(r"(^|\.)(lora_\w+|ia3_l|prompt_encoder)\.")  # also those that peft did not make


@dataclass(kw_only=True)
class Match:
    stored: dict[TensorInfo, Stored] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def match_keys(
    model: ModelPlan, file: dict[str, Stored], source: str, names: Names, fresh: Fresh, adapters: set[TensorInfo]
) -> Match:
    """Finds each tensor in the file. It may lack what is `fresh`, the `adapters`' own tensors and a task head."""
    shapes = {key: info.shape for info, keys in names.keys.items() for key in keys}
    for wrapper in ("module.", f"{COMPILED_CHILD}."):
        if all(key.startswith(wrapper) and key not in shapes for key in file):
            file = {key.removeprefix(wrapper): value for key, value in file.items()}
    needed = _needed(model, names, adapters)
    pretrained = _transformers_models(model, names)
    fqns = {key for info in model.tensors for key in (*info.fqns, info.fqn)}
    of_peft = {key: value for key, value in file.items() if key in fqns and key not in shapes}
    others = {key: value for key, value in file.items() if key not in of_peft}
    file = of_peft | _with_keys_of_model(others, pretrained, shapes, {k for info in needed for k in names.keys[info]})

    found: dict[TensorInfo, str] = {}
    for info, keys in names.keys.items():
        # A copy in `modules_to_save` starts as its original, which the file may hold under the key of a tied weight.
        keys = [*info.fqns, *keys, *names.keys[names.originals.get(info, info)]]
        if (key := next((key for key in keys if key in file), None)) is not None:
            found[info] = key
    read = {info: key for info, key in found.items() if info not in fresh.tensors}
    misshapen = {info: key for info, key in read.items() if file[key].shape != tuple(info.shape)}
    absent = [info for info in needed if info not in found and info not in fresh.tensors]
    unknown = [key for key in file if key not in fqns and key not in shapes and not fresh.covers(key)]

    new: list[TensorInfo] = []
    unused: list[str] = []
    filled = {key for info in found for key in names.keys[info]}
    for scope, module in pretrained.items():
        obsolete = {join(scope, key) for key in _below(scope, dict.fromkeys(unknown)) if _is_obsolete(module, key)}
        unknown = [key for key in unknown if key not in obsolete]
        if absent or unknown:
            anatomy = Anatomy(module, _below(scope, shapes), filled=set(_below(scope, dict.fromkeys(filled))))
            heads = {join(scope, key) for key in anatomy.new_head()}
            new += [info for info in absent if heads.issuperset(names.keys[names.originals.get(info, info)])]
            unused += [join(scope, key) for key in _below(scope, dict.fromkeys(unknown)) if anatomy.is_other_head(key)]
    missing, extra = [info for info in absent if info not in new], [key for key in unknown if key not in unused]
    if missing or extra or misshapen:
        problems = {
            "Missing from the file": _first_keys(missing, names),
            "Not in the model": extra,
            "Of another shape": list(
                {
                    f"{key} ({file[key].shape} in the file, {tuple(info.shape)} in the model)": None
                    for info, key in misshapen.items()
                }
            ),
        }
        raise ShardwrightError(
            f"weights={source!r} does not match the model.",
            *(f"{what}: {listing(keys, 20)}." for what, keys in problems.items() if keys),
            "Build the model from the config that these weights were saved with.",
            _advise_fresh([*missing, *misshapen], names, fresh),
        )

    warnings = []
    if new or (unused and not fresh.tensors):  # who names new parts knows that the file has old ones
        warnings.append(_head_warning(source, _first_keys(new, names), unused))
    for info, key in found.items():
        if info in fresh.tied and file[key].shape == tuple(info.shape):
            warnings.append(
                f"fresh= also initializes {display_path(fresh.tied[info])}, which is tied to a weight that it names. "
                "Name both if that is meant, or build the model with the two untied."
            )
    return Match(stored={info: file[key] for info, key in read.items()}, warnings=warnings)


def _needed(model: ModelPlan, names: Names, adapters: set[TensorInfo]) -> list[TensorInfo]:
    """Returns the tensors that a file is expected to hold."""
    any_meta = any(info.tensor.is_meta for info in model.tensors)
    return [
        info
        for info, keys in names.keys.items()
        if keys and info not in adapters and not _ADAPTER.search(info.fqn)
        # A part that was added to a meta model, and has values, needs none from the file.
        if info.tensor.is_meta or (not any_meta and not info.hidden)
        if not info.fqn.endswith("num_batches_tracked")
    ]


def _first_keys(tensors: list[TensorInfo], names: Names) -> list[str]:
    return list(dict.fromkeys((names.keys[info] or [info.fqn])[0] for info in tensors))


def _advise_fresh(tensors: list[TensorInfo], names: Names, fresh: Fresh) -> str:
    """Names a whole module where none of its tensors is to be read, and otherwise single tensors."""
    wanted = set(_first_keys(tensors, names))
    kept = {above for keys in names.keys.values() if wanted.isdisjoint(keys) for k in keys for above in ancestors(k)}
    paths = sorted({next((above for above in ancestors(k)[-2::-1] if above not in kept), k) for k in wanted})
    if not paths:
        return ""
    if len(paths) > 8:
        return "Or name with fresh= the parts that should be initialized, and not read."
    return f"Or pass fresh={[*fresh.patterns, *paths]} to initialize these, and not read them."


def _head_warning(source: str, new: list[str], unused: list[str]) -> str:
    text = f"weights={source!r} was saved for another task."
    if new:
        text += f" Newly initialized, and in need of training: {listing(new)}."
    if unused:
        text += f" Not used: {listing(unused)}."
    return text


def _is_below(key: str, scope: str) -> bool:
    return not scope or key.startswith(f"{scope}.")


def _below(scope: str, by_key: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of the module at `scope`, under the keys of that module's own state dict."""
    start = len(scope) + 1 if scope else 0
    return {key[start:]: value for key, value in by_key.items() if _is_below(key, scope)}


def _transformers_models(model: ModelPlan, names: Names) -> dict[str, nn.Module]:
    """Returns the outermost transformers models, by where they lie among the keys."""
    found = {fqn: module for fqn, module in model.survey.by_fqn.items() if is_transformers_model(module)}
    return {names.plain(fqn): module for fqn, module in found.items() if found.keys().isdisjoint(ancestors(fqn)[1:])}


def _with_keys_of_model(
    file: dict[str, Stored], pretrained: dict[str, nn.Module], shapes: dict[str, torch.Size], needed: set[str]
) -> dict[str, Stored]:
    """Renames the file's keys. A wrapper takes its own state dict, or a file of the one transformers model in it."""

    def renamed(scope: str, part: dict[str, Stored]) -> dict[str, Stored]:
        loaded = _as_transformers_loads(pretrained[scope], part, _below(scope, shapes))
        return {join(scope, key): value for key, value in loaded.items()}

    if "" in pretrained:
        return renamed("", file)
    whole = dict(file)
    for scope in pretrained:
        part = {key: value for key, value in _below(scope, file).items() if join(scope, key) not in shapes}
        for key in part:
            del whole[join(scope, key)]
        if part:
            whole |= renamed(scope, part)
    waiting = [scope for scope in pretrained if any(_is_below(key, scope) for key in needed)]
    if len(waiting) != 1:
        return whole
    (scope,) = waiting

    def fit(keys: dict[str, Stored]) -> tuple[int, bool]:
        # Where the wrapper's attribute has the name of the body's prefix, only the file's head tells the two apart.
        return len(keys.keys() & shapes.keys()), all(key in shapes or _is_below(key, scope) for key in keys)

    return max(whole, renamed(scope, file), key=fit)


def _is_obsolete(model: nn.Module, key: str) -> bool:
    """Keys that older versions of a transformers model saved, and that `from_pretrained` passes over too."""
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
        if target not in shapes:  # its new name shows which part of the model it was meant for
            result[target if pattern is None else key] = stored[key]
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
