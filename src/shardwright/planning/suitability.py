"""Decides whether an optimizer gives plain PyTorch's numbers on the tensors that an engine hands it.

The choice of an engine asks `optimizer_obstacle`. `require_suitable` asks it again for each optimizer that is prepared
or steps, whenever its model was prepared, and adds the trial that needs the ranks. Both run before anything changes.

Under FSDP an optimizer steps whole tensors on their owners, or else the DTensors themselves. It gets DTensors if it is
known to be elementwise, and if owners cannot serve it but a trial shows that DTensors do.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.optim import Optimizer

from shardwright.distributed.batch_groups import fsdp_only
from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.sharding import fsdp_shard
from shardwright.errors import ShardwrightError
from shardwright.paths import display_path
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.known_optimizers import known_as
from shardwright.planning.optimizers import OptimizerRequirements, requirements_of, same
from shardwright.planning.plan import Plan
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.trial import Trial

_NO_KERNEL = "raises NotImplementedError"
_COUPLED = (
    "It gets no whole tensors, since its update of one depends on the others. If that is its own clipping, turn it off "
    "and pass max_grad_norm= to prepare()"
)
_SHARES_OUT = "does other work on each rank, as one does that shares out its tensors by itself"
_USE_SINGLE_DEVICE = "Use its variant for a single device, or engine='ddp'."
_PREPARE_IT = "Pass it to prepare(), which gives it whole tensors: opt = prepare(opt)."


def optimizer_obstacle(
    requirements: OptimizerRequirements,
    path: str,
    capabilities: Capabilities,
    offload: str | None,
    by_owners: bool | None = None,
) -> str | None:
    """Returns why the optimizer cannot step the parameter at `path` under this engine, or None if it can.

    `by_owners` says whether FSDP gives it whole tensors, where more than this one group has decided that.
    """
    if not capabilities.shards_optimizer:
        return None
    by_owners = capabilities.uses_dtensors and (requirements.takes_owners if by_owners is None else by_owners)
    gets_dtensors = capabilities.uses_dtensors and offload != "optimizer" and not by_owners
    # Every rank has a shard of every tensor under FSDP, and under the other engines only of some.
    keeps_places = requirements.skips_placeholders if by_owners else capabilities.uses_dtensors
    if not (requirements.separable or (requirements.coupled_at_times and gets_dtensors)):
        why = f"must see all weights: {requirements.failure or 'its update of one tensor depends on the others'}"
    elif offload and requirements.not_on_host:
        why = f"cannot step in host memory, as offload={offload!r} has it do: {requirements.not_on_host}"
    elif requirements.positional and not keeps_places:
        why = "must see all weights: its update of a tensor depends on that tensor's place in the group"
    elif requirements.raw_memory and gets_dtensors:
        why = "has native code that cannot step DTensors"
    elif not requirements.elementwise and capabilities.optim_sharding.cuts_tensors and not (gets_dtensors or by_owners):
        why = "gives other numbers on flat shards than on whole tensors, at once or after a warm-up"
    elif requirements.communicates and by_owners:
        why = "makes collectives of its own, which need the same tensors on every rank"
    else:
        return None
    return f"{requirements.name} (for {display_path(path)}) {why}"


def require_suitable(
    optimizer: Optimizer, by_id: Mapping[int, TensorInfo], plan: Plan, by_owners: bool | None = None
) -> None:
    """Raises if the optimizer cannot step the parameters that run under `plan`. All ranks call it.

    `by_id` gives their records, by the id of the tensor that the optimizer holds. `by_owners` says whether FSDP gives
    it whole tensors, if that is settled: one that is not prepared gets none.
    """
    capabilities, offload = plan.capabilities, plan.options.offload
    if not capabilities.shards_optimizer:
        return
    groups = []
    for group in optimizer.param_groups:
        if held := [by_id[id(param)] for param in group["params"] if id(param) in by_id]:
            groups.append((group, held, requirements_of(optimizer, group, plan.mesh.device)))
    if known_as(optimizer) == "unknown":
        _require_same_trials([each for *_, each in groups], optimizer, plan)
    could_take_owners = capabilities.uses_dtensors and all(each.takes_owners for *_, each in groups)
    if by_owners is None:
        by_owners = could_take_owners
    for group, held, requirements in groups:
        fix = _PREPARE_IT if could_take_owners and not by_owners else other_engines(requirements, plan.mesh)
        if why := optimizer_obstacle(requirements, held[0].path, capabilities, offload, by_owners):
            raise refusal(capabilities, why, fix)
        if capabilities.uses_dtensors and offload != "optimizer" and not by_owners:
            if not requirements.elementwise and (split := next((info for info in held if info.split), None)):
                raise ShardwrightError(
                    f"tensor_parallel splits {display_path(split.path)}, which {requirements.name} needs whole.",
                    fix if fix == _PREPARE_IT else f"{_COUPLED}. Or remove tensor_parallel.",
                )
            dims = {spec.dim for info in held if (spec := fsdp_shard(info.spec))}
            for dim in sorted({min(dim, 1) for dim in dims}):  # the trial's tensor is a matrix
                _require_dtensor_step(optimizer, requirements, bool(group.get("fused")), plan, dim, fix)


def _require_same_trials(found: list[OptimizerRequirements], optimizer: Optimizer, plan: Plan) -> None:
    """An optimizer that deals its tensors out among the ranks by itself shows each rank's trial something else."""
    outline = [(each.elementwise, each.separable, each.positional, each.communicates, each.state) for each in found]
    low, high = plan.mesh.control.barrier("prepare()", digest(outline))
    if low != high:
        fix = f"{_USE_SINGLE_DEVICE} {fsdp_only(plan.mesh)}".rstrip()
        raise refusal(plan.capabilities, f"{type(optimizer).__name__} {_SHARES_OUT}", fix)


def _require_dtensor_step(
    optimizer: Optimizer, requirements: OptimizerRequirements, fused: bool, plan: Plan, dim: int, fix: str
) -> None:
    """An optimizer that needs whole matrices may still be right on DTensors, which gather as needed."""
    where = "on sharded columns" if dim else "on sharded rows"
    for trial in requirements.trials:
        if not requirements.elementwise and (why := _fails_on_dtensors(optimizer, trial, plan.mesh, dim)):
            if not requirements.separable:
                why += f". {_COUPLED}"
            raise refusal(plan.capabilities, f"{where}, {requirements.name} {why}", fix)
        if fused and _fails_on_dtensors(optimizer, trial, plan.mesh, dim, fused=True) == _NO_KERNEL:
            raise refusal(
                plan.capabilities, f"{where}, torch has no fused {requirements.name}", "Leave out fused=True."
            )


def _fails_on_dtensors(optimizer: Optimizer, trial: Trial, mesh: Mesh, dim: int, fused: bool = False) -> str:
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor  # which takes half a second
    from torch.distributed.tensor.experimental import implicit_replication

    device_mesh, trial = mesh.device_mesh, replace(trial, device=mesh.device)
    placements = [*(Replicate() for _ in range(device_mesh.ndim - 1)), Shard(dim)]

    def shard(tensor: torch.Tensor) -> list[torch.Tensor]:
        return [distribute_tensor(tensor, device_mesh, placements, src_data_rank=None)]

    try:
        full = trial.run(optimizer, neighbour="after")
        with implicit_replication():
            sharded = replace(trial, settings={"fused": True} if fused else {}).run(optimizer, shard, "after")
        why = "" if same(sharded, full) else "gives other numbers"
    except Exception as error:
        why = f"raises {type(error).__name__}"
    return next(filter(None, mesh.control.gather("prepare()", why)), "")


def other_engines(requirements: OptimizerRequirements, mesh: Mesh) -> str:
    able = ["engine='fsdp'"] if requirements.takes_owners else []
    if requirements.separable and not requirements.positional:
        able.append("engine='fairscale'")
    able.append("engine='ddp'")
    return f"These can: {', '.join(able)}. {fsdp_only(mesh)}".rstrip()


def refusal(capabilities: Capabilities, why: str, fix: str) -> ShardwrightError:
    return ShardwrightError(f"{capabilities.spelled} cannot run this: {why}.", fix)
