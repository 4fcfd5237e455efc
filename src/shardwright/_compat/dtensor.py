"""Builds a DTensor around a local shard that stays where it is.

`DTensor.from_local` would move the shard to the mesh's device, but an offloaded shard must stay on the host.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from shardwright._compat.probes import require, require_attributes


def dtensor_like(like: torch.Tensor, shard: torch.Tensor) -> DTensor:
    """Returns a DTensor with the mesh, placements and full shape of `like`, and the memory and dtype of `shard`."""
    spec: Any = like._spec  # type: ignore[attr-defined]
    if shard.dtype != spec.tensor_meta.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=shard.dtype))
    return DTensor(shard, spec, requires_grad=False)


def on_mesh(tensor: DTensor, mesh: DeviceMesh) -> DTensor:
    """Returns the same DTensor on a mesh that has its own mesh's dimensions first. It is replicated over the rest."""
    placements = (*tensor.placements, *(Replicate() for _ in range(mesh.ndim - tensor.device_mesh.ndim)))
    return DTensor(shard_of(tensor), DTensorSpec(mesh, placements, tensor._spec.tensor_meta), requires_grad=False)


def shard_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor's own local tensor. `to_local()` would record a view of it for autograd."""
    return tensor._local_tensor  # type: ignore[attr-defined]


def replace_shard(tensor: torch.Tensor, shard: torch.Tensor) -> None:
    tensor._local_tensor = shard  # type: ignore[attr-defined]


def check() -> None:
    require_attributes(DTensor, "_spec", "_local_tensor")
    require_attributes(DTensorSpec, "shallow_copy_with_tensor_meta")
    require("dtype" in TensorMeta._fields, "a DTensor's spec holds its dtype")
