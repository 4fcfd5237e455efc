"""The global norm of gradients that may be split among ranks, and clipping by it."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from shardwright._compat.tensors import multiply_each_, norm_of_each
from shardwright.engines.base import ParamInfo


def global_norm(
    infos: Iterable[ParamInfo], device: torch.device, order: float = 2.0, overflow: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns the gradients' norm on the device, without waiting for it. Sharded ones cost one small all-reduce.

    `overflow` is added to this rank's share, so that an inf which one rank saw earlier reaches all.
    """
    by_group: dict[dist.ProcessGroup | None, list[torch.Tensor]] = {None: []}
    for info in infos:
        mesh, spec = info.engine.mesh, info.grad_spec
        # Of a tensor that tensor parallelism does not split, the first rank's counts. So all ranks get the same bits.
        is_replica = mesh.tensor.size > 1 and spec.is_sharded and info.split is None
        gradients = by_group.setdefault(mesh.model.group if is_replica else spec.norm_group, [])
        if not (is_replica and mesh.tensor.rank) and (gradient := info.engine.gradient(info)) is not None:
            gradients.append(gradient)
    norms = []
    for group, gradients in by_group.items():
        norm = local_norm(gradients, device, order)
        if overflow is not None:
            norm += overflow
        if group is not None and order == torch.inf:
            dist.all_reduce(norm, dist.ReduceOp.MAX, group)
        elif group is not None:
            dist.all_reduce(norm.pow_(order), group=group)
            norm.pow_(1 / order)
        norms.append(norm)
    return torch.linalg.vector_norm(torch.stack(norms), order)


def overflow(infos: list[ParamInfo], device: torch.device) -> torch.Tensor:
    """Returns 0 if what this rank holds of the gradients is finite, and inf otherwise."""
    gradients = [gradient for info in infos if (gradient := info.engine.gradient(info)) is not None]
    return (local_norm(gradients, device) * 0).nan_to_num(nan=torch.inf)


def local_norm(gradients: list[torch.Tensor], device: torch.device, order: float = 2.0) -> torch.Tensor:
    gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    gradients = [gradient for gradient in gradients if gradient.numel()]
    norms = [torch.zeros((), device=device, dtype=torch.float32)]
    for kind in dict.fromkeys((gradient.device, gradient.dtype) for gradient in gradients):
        alike = [gradient for gradient in gradients if (gradient.device, gradient.dtype) == kind]
        each = norm_of_each(alike, order, torch.promote_types(kind[1], torch.float32))
        norms.append(torch.linalg.vector_norm(torch.stack(each), order).to(device, torch.float32))
    return torch.linalg.vector_norm(torch.stack(norms), order)


def clip(infos: list[ParamInfo], norm: torch.Tensor, max_norm: float) -> None:
    """Scales the gradients by torch's formula, so that the numbers are those of `torch.nn.utils.clip_grad_norm_`."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    gradients = [gradient for info in infos if (gradient := info.engine.gradient(info)) is not None]
    for device in dict.fromkeys(gradient.device for gradient in gradients):
        multiply_each_([gradient for gradient in gradients if gradient.device == device], factor.to(device))
