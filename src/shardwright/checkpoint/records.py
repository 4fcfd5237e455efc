"""Finds the records of the tensors that models and optimizers hold, and the keys under which they are stored.

A prepared parameter has its engine's record. A buffer, or a parameter that is not prepared, has a fresh one from the
survey, whose spec says that each rank holds all of it.
"""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright._compat.modules import buffer_table
from shardwright.distributed.sharding import ShardSpec
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.engines.boundary import engine_of
from shardwright.engines.contents import survey_prepared
from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor, local_tensor
from shardwright.paths import display_path, join
from shardwright.planning.formats import format_of
from shardwright.planning.survey import PREPARED, survey
from shardwright.planning.tensor_info import TensorInfo
from shardwright.step.changes import refresh_records
from shardwright.transforms.wrappers import unwrap


def is_prepared(info: TensorInfo) -> bool:
    return param_info_of(info.tensor) is info


def is_trainable(info: TensorInfo) -> bool:
    return info.trains or info.tensor.requires_grad


def local_shard(info: TensorInfo) -> torch.Tensor:
    return info.engine.local_shard(info) if is_prepared(info) else local_tensor(info.tensor)


def optim_shard(info: TensorInfo) -> torch.Tensor | None:
    return info.optim_shard if is_prepared(info) else info.tensor


def optim_spec(info: TensorInfo) -> ShardSpec:
    return info.optim_spec if is_prepared(info) else info.spec


def model_tensors(model: nn.Module) -> dict[TensorInfo, list[str]]:
    """Returns the parameters and buffers that the model holds now, each with the keys that it has now.

    Frozen tensors in a quantization library's own format are left out.
    """
    if engine := engine_of(model):
        refresh_records(engine)
        surveyed = survey_prepared(engine.module)
    else:
        surveyed = survey(unwrap(model), {}).tensors
    keys: dict[TensorInfo, list[str]] = {}
    for fresh in surveyed:
        if not fresh.fqns or fresh.kind == "tensor":
            continue
        prepared = param_info_of(fresh.tensor)
        if prepared is None and (fresh.tensor.is_meta or is_dtensor(fresh.tensor)):
            raise ShardwrightError(
                f"{display_path(fresh.path)} has no whole value here.", "Pass the model to prepare()."
            )
        info = prepared or fresh
        if is_trainable(info) or not format_of(info.tensor).library_owned:
            keys.setdefault(info, []).extend(fresh.fqns)
    return keys


def tensors_at_prepare(model: nn.Module) -> dict[TensorInfo, list[str]]:
    """Returns what the model held at `prepare`, less all quantized tensors. The earliest checkpoints hold these."""
    keys = model_tensors(model)
    if engine := engine_of(model):
        keys = {info: info.fqns for info in (*engine.params, *engine.borrowed) if not info.engine.adopter}
        for first in engine.first_buffers:
            keys[TensorInfo(tensor=getattr(*first.owners[0]), kind="buffer", hidden=first.hidden)] = first.fqns
    return {info: fqns for info, fqns in keys.items() if not format_of(info.tensor).library_owned}


def empty_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Returns the buffers that are registered as None, by key."""
    found: dict[str, tuple[nn.Module, str]] = {}
    for path, module in unwrap(model).named_modules():
        found |= {join(path, name): (module, name) for name, value in buffer_table(module).items() if value is None}
    return found


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    modules = unwrap(model).named_modules()
    return {key: module for key, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state}


def optimizer_tensors(
    optimizer: Optimizer, models: Sequence[nn.Module], at_prepare: bool = False
) -> tuple[dict[str, TensorInfo], list[str]]:
    """Returns the optimizer's parameters by key, in its order, and the keys of those that belong to no model.

    With `at_prepare`, parameters that were added to a model after `prepare` count as belonging to none.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    in_models = _in_models([info for param in params if (info := param_info_of(param))], models, at_prepare)
    named: dict[str, TensorInfo] = {}
    numbers: dict[nn.Module, int] = {}
    outside: list[str] = []

    def add(model: nn.Module, key: str, info: TensorInfo) -> None:
        number = numbers.setdefault(model, len(numbers))
        named[f"{number}:{key}" if number else key] = info

    for param in params:
        info = param_info_of(param)
        if found := in_models.get(id(info.tensor if info else param)):
            add(*found)
        elif info and PREPARED in vars(info.engine.module):  # frozen and quantized, or no longer in its model
            add(info.engine.module, info.fqn if info.format.library_owned else f"removed {info.fqn}", info)
        else:
            outside.append(f"outside tensor {len(outside)}")
            named[outside[-1]] = info or TensorInfo(tensor=param, kind="parameter", hidden=False)
    return named, outside


def _in_models(
    prepared: list[ParamInfo], models: Sequence[nn.Module], at_prepare: bool
) -> dict[int, tuple[nn.Module, str, TensorInfo]]:
    """Returns each tensor's model, key and record, by its id. One that models share goes with its own engine's."""
    engines = dict.fromkeys(info.engine for info in prepared)
    adopters = [engine.adopter() if engine.adopter and not at_prepare else engine for engine in engines]
    roots = [engine.module for engine in adopters if engine and PREPARED in vars(engine.module)]
    found: dict[int, tuple[nn.Module, str, TensorInfo]] = {}
    for model in dict.fromkeys([*roots, *(model for model in models if not engine_of(model))]):
        tensors = tensors_at_prepare(model) if at_prepare else model_tensors(model)
        for info, keys in tensors.items():
            if id(info.tensor) not in found or (is_prepared(info) and info.engine.module is model):
                found[id(info.tensor)] = model, keys[0], info
    return found
