"""Binds optimizers, in place, to the weights that the engines now run."""

from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright.engines.base import Engine, live
from shardwright.engines.weights import weight_of
from shardwright.errors import ShardwrightError
from shardwright.nested import local, map_tensors, tensors_in
from shardwright.normalization.fingerprint import fingerprint
from shardwright.options import Options
from shardwright.paths import shown
from shardwright.planning.optimizers import needs_of
from shardwright.planning.survey import MARK
from shardwright.runtime.peers import digest
from shardwright.runtime.world import World
from shardwright.step.window import Window
from shardwright.training.arguments import STEP_OPTIONS
from shardwright.training.changes import claim_outside_tensors, replicate
from shardwright.training.optimizer import PreparedOptimizer, prepared_class, stepper_of
from shardwright.training.stepper import Stepper


def engines_of(optimizer: Optimizer) -> list[Engine]:
    weights = (weight_of(param) for group in optimizer.param_groups for param in group["params"])
    return list(dict.fromkeys(weight.engine for weight in weights if weight))


def models_of(optimizer: Optimizer) -> list[Engine]:
    """Also those to which the optimizer's parameters were added after they were prepared."""
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    engines = [engine for engine in engines_of(optimizer) if engine.adopter is None]
    others = [engine for engine in list(live) if MARK in vars(engine.module) and engine not in engines]
    return engines or [engine for engine in others if not held.isdisjoint(map(id, engine.module.parameters()))]


def check_optimizer(optimizer: Optimizer, here: World) -> None:
    """For weights that were prepared earlier, what the plan checks for those of this call."""
    for engine in engines_of(optimizer):
        traits = engine.traits
        if traits.operands == "all":
            continue
        for group in optimizer.param_groups:
            mine = [w for param in group["params"] if (w := weight_of(param)) and w.engine is engine]
            needs = needs_of(optimizer, group, here.device) if mine else None
            flat = traits.operands == "flat" or engine.options.offload == "optimizer"
            if needs and (not needs.separable or (flat and not needs.elementwise)):
                raise ShardwrightError(
                    f"{traits.spelled} cannot run this: {needs.name} (for {shown(mine[0].path)}) gives other numbers "
                    "on shards than on the whole model.",
                    "These can: " + "engine='fairscale', " * needs.separable + "engine='ddp'.",
                )
            if needs and (why := needs.placement_obstacle(traits, engine.options.offload)):
                raise ShardwrightError(
                    f"{traits.spelled} cannot run this: {needs.name} (for {shown(mine[0].path)}) {why}."
                )
        type(engine).check(engine.plan, [optimizer], here)


def rebind(optimizer: Optimizer, options: Options, given: set[str], here: World, loaders: list[Any]) -> None:
    """An option that this call does not give is inherited from the optimizer's model."""
    if stepper_of(optimizer) is None:
        models = [engine.options for engine in models_of(optimizer)] or [options]
        inherited = next((other for other in models if other.precision == "fp16"), models[0])
        mine = replace(inherited, **{name: getattr(options, name) for name in STEP_OPTIONS if name in given})
        _share_state(optimizer, here)
        vars(optimizer)["_stepper"] = Stepper(optimizer, Window(mine, here, loaders), _bind)
        kind: Any = type(optimizer)
        optimizer.__class__ = prepared_class(PreparedOptimizer, kind)
    _bind(optimizer)


def _bind(optimizer: Optimizer) -> None:
    stepper = stepper_of(optimizer)
    assert stepper is not None
    if outside := [param for param in stepper.params() if weight_of(param) is None]:  # such as a learned temperature
        tensors = {f"outside_tensor_{index}": tensor for index, tensor in enumerate(outside)}
        stepper.outside.append(replicate(tensors, stepper.window.options, stepper.window.here))
        claim_outside_tensors()
    for group in optimizer.param_groups:
        for index, param in enumerate(group["params"]):
            weight = weight_of(param)
            if weight and weight.param is not param:
                group["params"][index] = weight.param
                if param in optimizer.state:
                    optimizer.state[weight.param] = optimizer.state.pop(param)
    stepper.refresh()


def _share_state(optimizer: Optimizer, here: World) -> None:
    """State from earlier steps is rank 0's, as the weights are."""
    if here.size == 1:
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [optimizer.state.get(param) for param in params]
    low, high = here.peers.meet("prepare()", digest([fingerprint(local(t)) for t in tensors_in(states, objects=True)]))
    for param, state in zip(params, states, strict=True) if low != high else ():
        if state := here.peers.broadcast(map_tensors(state, torch.Tensor.cpu, objects=True)):
            optimizer.state[param] = state
        else:
            optimizer.state.pop(param, None)
