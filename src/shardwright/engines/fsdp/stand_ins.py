"""The parameters on the meta device that FSDP is given in place of the model's own."""

import torch
from torch import nn

from shardwright._compat.modules import parameter_table
from shardwright.distributed.mesh import Mesh
from shardwright.engines.base import ParamInfo
from shardwright.nested import is_dtensor
from shardwright.planning.plan import ModelPlan


def register_stand_ins(infos: list[ParamInfo], model: ModelPlan, mesh: Mesh) -> dict[ParamInfo, nn.Parameter]:
    """Puts a stand-in in all places of each sharded parameter. In a layer that is split, it is a DTensor."""
    stand_ins = {}
    for info in infos:
        if info.spec.is_sharded:
            dtype = torch.float32 if info.packing else info.dtype  # before 2.13, FSDP takes no integers here
            empty = torch.empty(info.shape, dtype=dtype, device="meta")
            stand_ins[info] = nn.Parameter(empty, info.tensor.requires_grad)
            register(info, stand_ins[info])
    if mesh.tensor.size == 1:
        return stand_ins

    from shardwright.transforms.tensor_parallel import split_layers

    split_layers(model, mesh)
    for info in stand_ins:  # a style makes a new parameter for each place of a tied one
        places = [parameter_table(owner)[name] for owner, name in info.owners]
        chosen = next((param for param in places if param is not None and is_dtensor(param)), places[0])
        assert isinstance(chosen, nn.Parameter)
        chosen.requires_grad_(info.tensor.requires_grad)
        stand_ins[info] = chosen
        register(info, chosen)
    return stand_ins


def register(info: ParamInfo, param: torch.Tensor) -> None:
    for owner, name in info.owners:
        parameter_table(owner)[name] = param
