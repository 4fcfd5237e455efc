"""Decides whether an optimizer gives plain PyTorch's numbers on the tensors that an engine hands it.

The choice of an engine asks `optimizer_obstacle`. `require_suitable` asks it again for each optimizer that is prepared
or steps, whenever its model was prepared, and adds the trial that needs the ranks. Both run before anything changes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright.distributed.mesh import Mesh
from shardwright.distributed.sharding import DimShard
from shardwright.errors import ShardwrightError
from shardwright.paths import display_path
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.optimizers import OptimizerRequirements, alike, requirements_of, trial
from shardwright.planning.plan import Plan
from shardwright.planning.tensor_info import TensorInfo

_NO_KERNEL = "raises NotImplementedError"


def optimizer_obstacle(
    requirements: OptimizerRequirements, path: str, capabilities: Capabilities, offload: str | None
) -> str | None:
    """Returns why the optimizer cannot step the parameter at `path` under this engine, or None if it can."""
    if not capabilities.shards_optimizer:
        return None
    gets_dtensors = capabilities.uses_dtensors and offload != "optimizer"
    if not requirements.separable:
        why = f"must see all weights: {requirements.failure or 'its update of one tensor depends on the others'}"
    elif offload and requirements.not_on_host:
        why = f"cannot step in host memory, as offload={offload!r} has it do: {requirements.not_on_host}"
    elif requirements.raw_memory and gets_dtensors:
        why = "has native code that cannot step DTensors. With offload='optimizer' it gets plain tensors"
    elif not requirements.elementwise and capabilities.optim_sharding.cuts_tensors and not gets_dtensors:
        why = "gives other numbers on flat shards than on whole tensors"
    else:
        return None
    return f"{requirements.name} (for {display_path(path)}) {why}"


def require_suitable(optimizer: Optimizer, by_id: Mapping[int, TensorInfo], plan: Plan) -> None:
    """Raises if the optimizer cannot step the parameters that run under `plan`. All ranks call it.

    `by_id` gives their records, by the id of the tensor that the optimizer holds.
    """
    capabilities, offload = plan.capabilities, plan.options.offload
    if not capabilities.shards_optimizer:
        return
    for group in optimizer.param_groups:
        held = [by_id[id(param)] for param in group["params"] if id(param) in by_id]
        if not held:
            continue
        planned = held[0].requirements if plan.models else None  # an engine's own plan keeps no models
        requirements = planned or requirements_of(optimizer, group, plan.mesh.device)
        if why := optimizer_obstacle(requirements, held[0].path, capabilities, offload):
            raise _refusal(capabilities, why, _other_engines(requirements))
        if capabilities.uses_dtensors and offload != "optimizer":
            dims = {info.spec.dim for info in held if isinstance(info.spec, DimShard)}
            for dim in sorted({min(dim, 1) for dim in dims}):  # the trial's tensor is a matrix
                _require_dtensor_step(optimizer, group, requirements, plan, dim)


def _require_dtensor_step(
    optimizer: Optimizer, group: dict[str, Any], requirements: OptimizerRequirements, plan: Plan, dim: int
) -> None:
    """An optimizer that needs whole matrices may still be right on DTensors, which gather as needed."""
    where = "on sharded columns" if dim else "on sharded rows"
    if not requirements.elementwise and (why := _fails_on_dtensors(optimizer, group, plan.mesh, dim)):
        fix = (
            "Prepare it together with its model, which is then sharded by rows."
            if dim
            else _other_engines(requirements)
        )
        raise _refusal(plan.capabilities, f"{where}, {requirements.name} {why}", fix)
    if group.get("fused") and _fails_on_dtensors(optimizer, group, plan.mesh, dim, fused=True) == _NO_KERNEL:
        why = f"{where}, torch has no fused {requirements.name}"
        raise _refusal(plan.capabilities, why, "Leave out fused=True.")


def _fails_on_dtensors(optimizer: Optimizer, group: dict[str, Any], mesh: Mesh, dim: int, fused: bool = False) -> str:
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor  # which takes half a second
    from torch.distributed.tensor.experimental import implicit_replication

    device_mesh = mesh.device_mesh
    placements = [*(Replicate() for _ in range(device_mesh.ndim - 1)), Shard(dim)]

    def shard(tensor: torch.Tensor) -> list[torch.Tensor]:
        return [distribute_tensor(tensor.to(mesh.device), device_mesh, placements, src_data_rank=None)]

    try:
        (full,), _ = trial(optimizer, group, lambda tensor: [tensor.to(mesh.device)])
        with implicit_replication():
            (sharded,), _ = trial(optimizer, group, shard, fused)
        why = "" if alike(sharded.full_tensor(), full) else "gives other numbers"  # type: ignore[attr-defined]
    except Exception as error:
        why = f"raises {type(error).__name__}"
    return next(filter(None, mesh.control.gather("prepare()", why)), "")


def _other_engines(requirements: OptimizerRequirements) -> str:
    if requirements.separable:
        return "These can: engine='fairscale', which shards whole tensors, and engine='ddp'."
    return "These can: engine='ddp'."


def _refusal(capabilities: Capabilities, why: str, fix: str) -> ShardwrightError:
    return ShardwrightError(f"{capabilities.spelled} cannot run this: {why}.", fix)
