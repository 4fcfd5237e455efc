"""`tensor_parallel=N`: runs the plan's layers on each rank's part of their weights."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright._compat.modules import parameter_table
from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError
from shardwright.log import warn
from shardwright.paths import ancestors, display_path
from shardwright.planning.plan import ModelPlan, Region
from shardwright.planning.splits.local import local_part
from shardwright.planning.tensor_info import TensorInfo


def split_layers(model: ModelPlan, mesh: Mesh) -> None:
    """Gives the layers their styles. Their split parameters, which are on the meta device, become DTensors."""
    from shardwright.transforms.tensor_parallel.regions import adapt_region
    from shardwright.transforms.tensor_parallel.streams import keeping_draws
    from shardwright.transforms.tensor_parallel.styles import SharedInput, give_style, make_plain, sum_gradient

    modules, tensor_mesh = model.survey.by_fqn, mesh.tensor_mesh
    dims = {
        owner: info.split.dim for info in model.tensors if info.split for owner, name in info.owners if name == "weight"
    }
    for region in model.regions:
        if len(region.columns) > 1:
            SharedInput([getattr(modules[fqn], "base_layer", modules[fqn]) for fqn in region.columns], tensor_mesh)
    for fqn, style in model.styles.items():
        give_style(modules[fqn], style, dims[modules[fqn]], tensor_mesh)
        if style != "column" or fqn in model.overwritten:
            modules[fqn].register_forward_hook(make_plain)
    for region in model.regions:
        adapt_region(region, modules, mesh, partial(sum_gradient, tensor_mesh), ExitStack())
        _watch_columns(region, modules)
    for fqn in {above for layer in model.styles for above in ancestors(layer)} & modules.keys():
        vars(modules[fqn])["_shardwright_context_fn"] = keeping_draws  # which transforms/recompute.py looks for
    _guard_attention_weights(model)


def split_double(double: ModelPlan, mesh: Mesh) -> None:
    """Splits the layers in a double's `styles`, whose weights become DTensors of this rank's parts."""
    from torch.distributed.tensor import DTensor, Shard

    modules = double.survey.by_fqn
    layers = {modules[fqn] for fqn in double.styles}
    regions = [region for region in double.regions if not layers.isdisjoint(modules[region.row].modules())]
    splits = {info: info.split for info in double.tensors if info.split and any(m in layers for m, _ in info.owners)}

    def register(info: TensorInfo, value: torch.Tensor) -> None:
        param = nn.Parameter(value, info.tensor.requires_grad)
        for owner, name in info.owners:
            if owner in layers:
                parameter_table(owner)[name] = param

    for info in splits:
        register(info, torch.empty_like(info.tensor, device="meta", memory_format=torch.contiguous_format))
    split_layers(replace(double, regions=regions), mesh)
    for info, split in splits.items():
        part = local_part(info.tensor.detach(), split, mesh.tensor.rank, mesh.tensor.size)
        stride = torch.empty(info.tensor.shape, device="meta").stride()
        register(
            info, DTensor.from_local(part, mesh.tensor_mesh, [Shard(split.dim)], shape=info.tensor.shape, stride=stride)
        )


def adapt_modules(model: ModelPlan, mesh: Mesh) -> ExitStack:
    """Has the model's code take a rank's shapes, with no styles and no collectives. Closing the result undoes it."""
    from shardwright.transforms.tensor_parallel.regions import adapt_region

    undo = ExitStack()
    for region in model.regions:
        adapt_region(region, model.survey.by_fqn, mesh, lambda param: param, undo)
    return undo


def _watch_columns(region: Region, modules: dict[str, nn.Module]) -> None:
    """Warns of a column that is called outside its pair's module. A method may still hand its output to the row."""
    is_inside = False

    def note(entering: bool, *_: Any) -> None:
        nonlocal is_inside
        if not torch.compiler.is_compiling():
            is_inside = entering and not in_backward()  # a recomputation may stop before the call ends

    def check(fqn: str, *_: Any) -> None:
        if not (torch.compiler.is_compiling() or is_inside or in_backward()):
            warn(
                f"{display_path(fqn)} is called outside {display_path(region.owner)}. Under tensor_parallel it returns "
                "only this rank's features. For all of them, make the call inside `with sw.unsharded(model):`."
            )

    modules[region.owner].register_forward_pre_hook(partial(note, True))
    modules[region.owner].register_forward_hook(partial(note, False))
    for fqn in region.columns:
        modules[fqn].register_forward_pre_hook(partial(check, fqn))


def _guard_attention_weights(model: ModelPlan) -> None:
    """transformers collects attention weights by hooks, which would see only a rank's heads."""
    above = {fqn for region in model.regions if region.has_heads for fqn in ancestors(region.owner)}
    for fqn, module in model.survey.by_fqn.items():
        if fqn in above and hasattr(type(module), "can_record_outputs"):
            module.register_forward_pre_hook(_refuse_attention_weights, with_kwargs=True)


def _refuse_attention_weights(module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    asked = kwargs.get("output_attentions")
    if getattr(module.config, "output_attentions", False) if asked is None else asked:
        raise ShardwrightError(
            "output_attentions=True cannot be honoured under tensor_parallel, where a rank has only its own heads.",
            "Make the call inside `with sw.unsharded(model):`, or remove tensor_parallel.",
        )
