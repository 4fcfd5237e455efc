"""Decides the dtype that each tensor is stored in, and the one that the model computes in."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from shardwright.nested import is_distributed
from shardwright.options import Options
from shardwright.paths import key_of, lineage, no_match, select
from shardwright.planning.survey import Found, Survey

HALVES = (torch.float16, torch.bfloat16)
_CASTABLE = (*HALVES, torch.float32, torch.float64)
_TARGETS = {"bf16": torch.bfloat16, "fp16": torch.float16, "bf16-true": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Compute:
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    inputs: frozenset[torch.dtype] = frozenset()  # inputs of these dtypes are cast to `dtype`
    upcast: bool = False  # 16-bit outputs come back as fp32
    kept: tuple[str, ...] = ()  # keys of the modules that compute in their own dtype


def is_quantized(tensor: torch.Tensor) -> bool:
    """Quantized weights are subclasses that carry their scales, and know how to move themselves."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return tensor.is_quantized
    if is_distributed(tensor):
        return False
    return any(hasattr(tensor, name) for name in ("quant_state", "SCB", "__tensor_flatten__"))


def plan_dtypes(survey: Survey, trains: set[Found], options: Options) -> tuple[dict[Found, torch.dtype], Compute]:
    castable = [f for f in survey.tensors if f.tensor.dtype in _CASTABLE and not is_quantized(f.tensor)]
    sizes: Counter[torch.dtype] = Counter()
    for found in castable:
        if found.kind == "parameter":
            sizes[found.tensor.dtype] += found.tensor.numel()
    main = max(sizes, key=sizes.__getitem__, default=torch.float32)
    target = _TARGETS.get(options.precision, main)
    overrides = _overrides(survey, options)
    wide = _kept_in_fp32(survey, target)

    dtypes = {found: found.tensor.dtype for found in survey.tensors}
    free = []
    for found in castable:
        told = [overrides[k] for p in found.paths for k in lineage(key_of(p)) if k in overrides] if overrides else []
        if told:
            if isinstance(told[0], torch.dtype) and (found.kind == "parameter" or found.key in overrides):
                dtypes[found] = told[0]
            continue
        free.append(found)
        if found.kind == "parameter":
            dtypes[found] = _weight_dtype(found.tensor.dtype, found in trains, options.precision, target)
            if dtypes[found] in HALVES and dtypes[found] != found.tensor.dtype and found in wide:
                dtypes[found] = torch.float32
    # A 16-bit buffer whose weights change dtype is widened, which loses nothing and suits any of them.
    recast = {f.tensor.dtype for f in free if dtypes[f] != f.tensor.dtype} & set(HALVES)
    for found in free:
        if found.kind != "parameter" and found.tensor.dtype in recast:
            dtypes[found] = torch.float32

    stored = {dtypes[found] for found in castable if found.kind == "parameter"}
    mixed = options.precision in ("bf16", "fp16")
    uneven = len(stored) > 1 or (options.precision == "bf16-true" and any(dtypes[f] != target for f in castable))
    autocast = target in HALVES and (mixed or uneven)
    kept = [key for key, told in overrides.items() if told == "keep" or (not autocast and told != target)]
    inputs = set(_CASTABLE) if options.precision == "bf16-true" else recast - stored
    return dtypes, Compute(target, autocast, frozenset(inputs - {target}), mixed, tuple(sorted(kept)))


def _weight_dtype(now: torch.dtype, trains: bool, precision: str, target: torch.dtype) -> torch.dtype:
    if precision in ("fp32", "bf16-true"):
        return target
    if trains and precision != "auto":
        return torch.float32
    return target if now in HALVES else now


def _overrides(survey: Survey, options: Options) -> dict[str, torch.dtype | str]:
    overrides: dict[str, torch.dtype | str] = {}
    for pattern, dtype in options.dtypes.items():
        keys = select(pattern, survey.keys)
        if not keys:
            raise no_match("dtypes", pattern, survey.keys)
        overrides.update(dict.fromkeys(keys, dtype))
    return overrides


def _kept_in_fp32(survey: Survey, target: torch.dtype) -> set[Found]:
    """Weights that the model says must not be narrowed, and those that stand beside fp32 running statistics."""
    if target not in HALVES:
        return set()
    declared = {
        key: names
        for key, module in survey.by_key.items()
        if (names := [*_declared(module, "_keep_in_fp32_modules"), *_declared(module, "_keep_in_fp32_modules_strict")])
    }
    return {
        found
        for found in survey.tensors
        if any("running_mean" in home._buffers for home, _ in found.homes)
        or (declared and any(f".{n}." in f".{found.key}." for k in lineage(found.key) for n in declared.get(k, ())))
    }


def _declared(module: nn.Module, name: str) -> list[str]:
    return list(vars(module).get(name) or getattr(type(module), name, None) or ())
