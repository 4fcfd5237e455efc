"""Binds optimizers, in place, to the weights that the engines now run."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwright.engines import ENGINES, engine_class, replicating
from shardwright.engines.base import Engine
from shardwright.engines.weights import weight_of
from shardwright.errors import ShardwrightError
from shardwright.nested import local, map_tensors, tensors_in
from shardwright.normalization.fingerprint import fingerprint
from shardwright.normalization.place import place, stage
from shardwright.options import Options
from shardwright.paths import shown
from shardwright.planning.agree import agree
from shardwright.planning.optimizers import needs_of
from shardwright.planning.plan import Plan
from shardwright.planning.planner import make_plan
from shardwright.planning.survey import survey
from shardwright.runtime.peers import digest
from shardwright.runtime.world import World
from shardwright.training.arguments import STEP_OPTIONS
from shardwright.training.optimizer import PreparedOptimizer, Stepper, prepared_class, stepper_of
from shardwright.training.usage import Usage
from shardwright.training.window import Window


def engines_of(optimizer: Optimizer) -> list[Engine]:
    weights = (weight_of(param) for group in optimizer.param_groups for param in group["params"])
    return list(dict.fromkeys(weight.engine for weight in weights if weight))


def check_optimizer(optimizer: Optimizer, plan: Plan, here: World) -> None:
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
        type(engine).check(replace(plan, options=engine.options, models=[]), [optimizer], here)


def rebind(optimizer: Optimizer, options: Options, given: set[str], here: World, loaders: list[Any]) -> None:
    """An option that this call does not give is inherited from the optimizer's model."""
    if stepper_of(optimizer) is None:
        models = [engine.options for engine in engines_of(optimizer)] or [options]
        inherited = next((other for other in models if other.precision == "fp16"), models[0])
        mine = replace(inherited, **{name: getattr(options, name) for name in STEP_OPTIONS if name in given})
        _share_state(optimizer, here)
        vars(optimizer)["_stepper"] = Stepper(optimizer, Window(mine, here, loaders), _bind)
        for inner in vars(optimizer).values():
            if isinstance(inner, Optimizer):  # as in a lookahead
                vars(inner)["_stepped_by_prepared"] = True
        kind: Any = type(optimizer)
        optimizer.__class__ = prepared_class(PreparedOptimizer, kind)
    _bind(optimizer)


def _bind(optimizer: Optimizer) -> None:
    stepper = stepper_of(optimizer)
    assert stepper is not None
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if outside := [param for param in params if weight_of(param) is None]:
        stepper.outside.append(_prepare_outside(outside, stepper.window.options, stepper.window.here))
    for group in optimizer.param_groups:
        for index, param in enumerate(group["params"]):
            weight = weight_of(param)
            if weight and weight.param is not param:
                group["params"][index] = weight.param
                if param in optimizer.state:
                    optimizer.state[weight.param] = optimizer.state.pop(param)
    stepper.refresh()


def _prepare_outside(tensors: list[torch.Tensor], options: Options, here: World) -> Engine:
    """Tensors that belong to no model, such as a learned temperature, become a small replicated one."""
    holder = nn.Module()
    holder._parameters.update({f"outside_tensor_{index}": tensor for index, tensor in enumerate(tensors)})  # type: ignore[misc]
    traits = ENGINES[0] if here.size == 1 else replicating()
    settings = Options(engine=traits.engine, find_unused=options.find_unused, dtypes={"*": "keep"})
    plan = make_plan([survey(holder, {})], [], settings, here, ENGINES, must_fit=False)
    agree(plan, [], [], here.peers)
    staged = stage(plan.models[0], plan, here)
    place(plan.models[0], staged)
    engine = engine_class(traits)(plan.models[0], plan, here)
    engine.wrap(plan.models[0], staged)
    return engine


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


@functools.cache
def guard_other_optimizers() -> None:
    """From now on, an optimizer that was left out of `prepare` either steps rightly or is refused."""
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(_after_any_step)


def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
    if "_stepper" in optimizer.__dict__ or "_stepped_by_prepared" in optimizer.__dict__:
        return
    by_engine: dict[Engine, list[Any]] = {}
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        if weight := weight_of(param):
            engine, options = weight.engine, weight.engine.options
            asks = options.accumulate > 1 or options.max_grad_norm or options.precision == "fp16" or options.offload
            if weight.param is not param or engine.traits.operands not in ("all", "rows") or asks:
                raise ShardwrightError(
                    f"this {type(optimizer).__name__} holds {shown(weight.path)}, but was not prepared with its model.",
                    "Pass it to prepare(): model, opt = prepare(model, opt).",
                )
            by_engine.setdefault(engine, []).append(weight)
    usages = vars(optimizer).setdefault("_usages", {}) if by_engine else {}
    for engine, weights in by_engine.items():
        if engine not in usages or usages[engine].weights != weights:
            usages[engine] = Usage(engine, weights)
        with engine.editing():
            engine.finish_gradients(weights)
        usages[engine].settle()


def _after_any_step(optimizer: Optimizer, *_: Any) -> None:
    usages = optimizer.__dict__.get("_usages")
    for engine, usage in usages.items() if usages else ():
        usage.stepped()
        engine.buffers.follow_main()
