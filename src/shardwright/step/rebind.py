"""Binds optimizers, in place, to the weights that the engines now run."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright.distributed.control import digest
from shardwright.distributed.fingerprint import fingerprint
from shardwright.distributed.mesh import Mesh
from shardwright.engines.base import Engine, all_engines, param_info_of
from shardwright.nested import is_dtensor, local_tensor, map_tensors, tensors_in
from shardwright.options import Options
from shardwright.options.schema import STEP_OPTIONS
from shardwright.planning.suitability import require_suitable
from shardwright.planning.survey import PREPARED
from shardwright.step.changes import claim_outside_tensors, replicate, require_replicable
from shardwright.step.optimizer import PreparedOptimizer, stepper_of
from shardwright.step.optimizer_methods import follow_methods
from shardwright.step.stepper import Stepper
from shardwright.step.window import Window
from shardwright.subclassing import prepared_class


def engines_of(optimizer: Optimizer) -> list[Engine]:
    infos = (param_info_of(param) for group in optimizer.param_groups for param in group["params"])
    return list(dict.fromkeys(info.engine for info in infos if info))


def models_of(optimizer: Optimizer) -> list[Engine]:
    """Returns the engines of the optimizer's models, also where its parameters were added after `prepare`."""
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    engines = [engine for engine in engines_of(optimizer) if engine.adopter is None]
    others = [engine for engine in list(all_engines) if PREPARED in vars(engine.module) and engine not in engines]
    return engines or [engine for engine in others if not held.isdisjoint(map(id, engine.module.parameters()))]


def check_optimizer(optimizer: Optimizer, by_owners: bool | None = None) -> None:
    """Raises if the optimizer does not suit the engines of models that were prepared earlier. All ranks call it.

    `by_owners` says whether FSDP gives it whole tensors, if that is settled.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for engine in engines_of(optimizer):
        # Under FSDP the optimizer may still hold the tensors that the parameters have replaced.
        infos = {id(param): info for param in params if (info := param_info_of(param)) and info.engine is engine}
        require_suitable(optimizer, infos, engine.plan, by_owners)


def check_outside_tensors(optimizer: Optimizer, planned: Collection[int]) -> None:
    """Raises unless the tensors that are in no model can be replicated. `planned` has the ids of this call's."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    require_replicable(param for param in params if id(param) not in planned and param_info_of(param) is None)


def rebind(optimizer: Optimizer, options: Options, given: set[str], mesh: Mesh, loaders: list[Any]) -> None:
    """Makes it a prepared optimizer. An option that this call does not give is inherited from its model."""
    if stepper_of(optimizer) is None:
        models = [engine.options for engine in models_of(optimizer)] or [options]
        inherited = next((other for other in models if other.precision == "fp16"), models[0])
        mine = replace(inherited, **{name: getattr(options, name) for name in STEP_OPTIONS if name in given})
        _share_state(optimizer, mesh)
        vars(optimizer)["_stepper"] = Stepper(optimizer, Window(mine, mesh, loaders), _bind_again)
        kind: Any = type(optimizer)
        prepared: Any = prepared_class(PreparedOptimizer, kind)
        optimizer.__class__ = prepared
        follow_methods(prepared, kind)
    _bind(optimizer)


def _bind_again(optimizer: Optimizer) -> None:
    """Follows a change to the groups of a prepared optimizer."""
    stepper = stepper_of(optimizer)
    assert stepper is not None
    is_settled = stepper.owners or stepper.owners.on_shards
    check_optimizer(optimizer, bool(stepper.owners) if is_settled else None)
    _bind(optimizer)


def _bind(optimizer: Optimizer) -> None:
    stepper = stepper_of(optimizer)
    assert stepper is not None
    if outside := [
        param for param in stepper.params() if param_info_of(param) is None
    ]:  # such as a learned temperature
        tensors = {f"outside_tensor_{index}": tensor for index, tensor in enumerate(outside)}
        stepper.outside.append(replicate(tensors, stepper.window.options, stepper.window.mesh))
        claim_outside_tensors()
    replaced = {}
    for group in optimizer.param_groups:
        for index, param in enumerate(group["params"]):
            info = param_info_of(param)
            if info and info.tensor is not param:
                group["params"][index], replaced[info] = info.tensor, param
                if param in optimizer.state:
                    optimizer.state[info.tensor] = optimizer.state.pop(param)
    stepper.refresh(replaced)


def _share_state(optimizer: Optimizer, mesh: Mesh) -> None:
    """Gives every rank rank 0's state from earlier steps, as it gets rank 0's parameters."""
    if mesh.job.size == 1:
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [optimizer.state.get(param) for param in params]
    tensors = tensors_in(states, objects=True)
    low, high = mesh.control.barrier("prepare()", digest([fingerprint(local_tensor(t)) for t in tensors]))
    if low == high or any(map(is_dtensor, tensors)):  # those come from steps that the ranks took together
        return
    for param, state in zip(params, states, strict=True):
        if state := mesh.control.broadcast(map_tensors(state, torch.Tensor.cpu, objects=True)):
            optimizer.state[param] = state
        else:
            optimizer.state.pop(param, None)
