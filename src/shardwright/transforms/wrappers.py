"""What the user, or another library, has already put around a model."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright._compat.layers import COMPILED_CHILD
from shardwright._compat.modules import (
    child_table,
)
from shardwright._compat.pretrained import (
    is_dispatched,
    is_offloaded,
)
from shardwright.distributed.world import world_alone
from shardwright.errors import ShardwrightError
from shardwright.nested import to_device
from shardwright.paths import display_path
from shardwright.planning.plan import ModelPlan
from shardwright.planning.survey import PREPARED, survey

_ENGINES = ("FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine", "ShardedDataParallel")


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the user's own module, without a wrapper of ours or of torch's.

    Args:
        model: A model, prepared or not. It may be wrapped by DDP, DataParallel or `torch.compile`.

    Returns:
        The module inside. It still runs on its engine.

    Example:
        config = sw.unwrap(model).config
    """
    while True:
        if isinstance(model, (DistributedDataParallel, nn.DataParallel)):
            model = model.module
        elif (inner := _compiled(model)) is not None:
            model = inner
        else:
            return model


def _compiled(model: nn.Module) -> nn.Module | None:
    return child_table(model).get(COMPILED_CHILD) if type(model).__name__ == "OptimizedModule" else None


def model_to_prepare(model: nn.Module) -> nn.Module:
    """Takes off `DataParallel`, and refuses other wrappers."""
    if PREPARED in vars(unwrap(model)):
        return unwrap(model)
    while isinstance(model, nn.DataParallel):
        model = model.module
    if _compiled(model) is not None:
        raise ShardwrightError(
            "the model is already wrapped by torch.compile, which would hide its blocks and rename its keys.",
            "Pass the plain model, and compile=True.",
        )
    for path, module in model.named_modules():
        names = [kind.__name__ for kind in type(module).__mro__]
        if wrapper := next((name for name in names if name in (*_ENGINES, "DistributedDataParallel")), None):
            raise ShardwrightError(
                f"{display_path(path)} is already wrapped or sharded ({wrapper}).",
                "Pass the plain model, and choose the wrapper with engine=.",
            )
        if PREPARED in vars(module):
            raise ShardwrightError(
                f"{display_path(path)} was already prepared by itself.", "Prepare either the whole model or its parts."
            )
        if is_offloaded(module):
            raise ShardwrightError(
                f"the device map offloads {display_path(path)} to the CPU or the disk, where it cannot train.",
                "Load the model without device_map, and use offload= if it does not fit.",
            )
    return model


def remove_device_dispatch(model: ModelPlan) -> None:
    """Takes off what would send tensors to other devices, or lets strays join a device map that is kept."""
    for module in model.survey.modules.values():
        if isinstance(module, nn.DataParallel):
            module.device_ids = []  # it then calls its module and no more, and the keys stay as they are
        if not model.keeps_device_map:
            vars(module).pop("hf_device_map", None)
            if is_dispatched(module):
                from accelerate.hooks import remove_hook_from_module

                remove_hook_from_module(module)
    if model.keeps_device_map:
        owners = {id(owner): owner for info in model.tensors for owner, _ in info.owners}
        for owner in owners.values():
            if not is_dispatched(owner) and not any(inner is not owner for inner in owner.modules()):
                owner.register_forward_pre_hook(_follow_weights, with_kwargs=True)


def _follow_weights(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return to_device((args, kwargs), device_of(module))


def device_of(model: nn.Module) -> torch.device:
    """Returns the device on which a model's inputs belong.

    Args:
        model: A model, prepared or not.

    Returns:
        The device that it computes on, also when its parameters are offloaded.

    Example:
        noise = torch.randn(8, 64, device=sw.device_of(model))
    """
    if not isinstance(model, nn.Module):
        raise ShardwrightError(f"device_of() takes an nn.Module, not a {type(model).__name__}.")
    model = unwrap(model)
    if PREPARED in vars(model):
        return vars(model)[PREPARED].device
    for tensors in (model.parameters, model.buffers, lambda: (f.tensor for f in survey(model, {}).tensors)):
        if device := next((info.device for info in tensors() if not info.is_meta), None):
            return device
    return world_alone("auto").device
