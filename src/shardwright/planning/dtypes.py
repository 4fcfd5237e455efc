"""Decides the dtype that each tensor is stored in, and the one that the model computes in."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from shardwright._compat.modules import (
    buffer_table,
)
from shardwright._compat.pretrained import (
    fp32_modules,
)
from shardwright.options import Options
from shardwright.paths import ancestors, fqn_of, no_match, select
from shardwright.planning.survey import Survey
from shardwright.planning.tensor_info import TensorInfo

HALVES = (torch.float16, torch.bfloat16)
_CASTABLE = (*HALVES, torch.float32, torch.float64)
_MATMULS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TARGETS = {"bf16": torch.bfloat16, "fp16": torch.float16, "bf16-true": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Compute:
    """How a model computes, and what happens to its inputs and outputs."""

    dtype: torch.dtype = torch.float32
    autocast: bool = False
    inputs: frozenset[torch.dtype] = frozenset()  # inputs of these dtypes are cast to `dtype`
    upcast: bool = False  # 16-bit outputs come back as fp32
    kept: tuple[str, ...] = ()  # FQNs of the modules that compute in their own dtype


def plan_dtypes(
    survey: Survey, trains: set[TensorInfo], options: Options
) -> tuple[dict[TensorInfo, torch.dtype], Compute]:
    """Returns the dtype to store each tensor in, and how the model computes."""
    castable = [info for info in survey.tensors if info.tensor.dtype in _CASTABLE and info.format.castable]
    sizes: Counter[torch.dtype] = Counter()
    for info in castable:
        if info.kind == "parameter":
            sizes[info.tensor.dtype] += info.tensor.numel()
    main = max(sizes, key=sizes.__getitem__, default=torch.float32)
    target = _TARGETS.get(options.precision, main)
    overrides = _overrides(survey, options)
    wide = _kept_in_fp32(survey, target)

    dtypes = {info: info.tensor.dtype for info in survey.tensors}
    free = []
    for info in castable:
        told = [overrides[k] for p in info.paths for k in ancestors(fqn_of(p)) if k in overrides] if overrides else []
        if told:
            if isinstance(told[0], torch.dtype) and (info.kind == "parameter" or info.fqn in overrides):
                dtypes[info] = told[0]
            continue
        free.append(info)
        if info.kind == "parameter":
            dtypes[info] = param_dtype(info.tensor.dtype, info in trains, options.precision, target)
            if dtypes[info] in HALVES and dtypes[info] != info.tensor.dtype and info in wide:
                dtypes[info] = torch.float32
    # A 16-bit buffer whose weights change dtype is widened, which loses nothing and suits any of them.
    recast = {info.tensor.dtype for info in free if dtypes[info] != info.tensor.dtype} & set(HALVES)
    for info in free:
        if info.kind != "parameter" and info.tensor.dtype in recast:
            dtypes[info] = torch.float32

    stored = {dtypes[info] for info in castable if info.kind == "parameter"}
    mixed = options.precision in ("bf16", "fp16")
    uneven = len(stored) > 1 or (options.precision == "bf16-true" and any(dtypes[info] != target for info in castable))
    autocast = target in HALVES and (mixed or uneven)
    kept = [fqn for fqn, told in overrides.items() if told == "keep" or (not autocast and told != target)]
    inputs = set(_CASTABLE) if options.precision == "bf16-true" else recast - stored
    return dtypes, Compute(
        dtype=target, autocast=autocast, inputs=frozenset(inputs - {target}), upcast=mixed, kept=tuple(sorted(kept))
    )


def param_dtype(now: torch.dtype, trains: bool, precision: str, target: torch.dtype) -> torch.dtype:
    """Returns the dtype to store a parameter in, where the model computes in `target`."""
    if precision in ("fp32", "bf16-true"):
        return target
    if trains and precision != "auto":
        return torch.float32
    return target if now in HALVES else now


def is_always_autocast(info: TensorInfo, compute: Compute) -> bool:
    """Returns whether autocast would narrow the parameter at every use, so that it can be gathered in 16 bits."""
    if not compute.autocast or info.dtype != torch.float32 or any(key in compute.kept for key in ancestors(info.fqn)):
        return False
    return all(type(owner) in _MATMULS or type(owner).__name__ == "Conv1D" for owner, _ in info.owners)


def _overrides(survey: Survey, options: Options) -> dict[str, torch.dtype | str]:
    overrides: dict[str, torch.dtype | str] = {}
    for pattern, dtype in options.dtypes.items():
        fqns = select(pattern, survey.fqns)
        if not fqns:
            raise no_match("dtypes", pattern, survey.fqns)
        overrides.update(dict.fromkeys(fqns, dtype))
    return overrides


def _kept_in_fp32(survey: Survey, target: torch.dtype) -> set[TensorInfo]:
    """Weights that the model says must not be narrowed, and those that stand beside fp32 running statistics."""
    if target not in HALVES:
        return set()
    declared = {fqn: names for fqn, module in survey.by_fqn.items() if (names := fp32_modules(module))}
    return {
        info
        for info in survey.tensors
        if any("running_mean" in buffer_table(owner) for owner, _ in info.owners)
        or (declared and any(f".{n}." in f".{info.fqn}." for k in ancestors(info.fqn) for n in declared.get(k, ())))
    }
