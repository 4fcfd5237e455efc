"""What `example=` adds to a plan: the peak of a step, the choices that go by it, and the refusal if it will not fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from shardwright.distributed.device import in_use
from shardwright.engines import ENGINES
from shardwright.errors import ShardwrightError
from shardwright.fitting.advice import advice, refusal
from shardwright.fitting.choices import choose, largest_batch, with_room_spent
from shardwright.fitting.examples import batch_size_of
from shardwright.fitting.predictor import Predictor, Way
from shardwright.garbage import without_collections
from shardwright.nested import tensors_in
from shardwright.planning.choice import Chooser
from shardwright.planning.example import Example
from shardwright.planning.plan import Forecast, Memory, Plan
from shardwright.planning.planner import placed
from shardwright.planning.report import lack_of_room


class _Decision(NamedTuple):
    """One rank's, for its own example."""

    need: int  # bytes, before anything was chosen
    way: Way
    reason: str
    memory: Memory
    forecast: Forecast


@without_collections()
def fitted(plan: Plan, optimizers: Sequence[Optimizer], example: Example) -> Plan:
    """Returns the plan to run. Each rank traces its own example, and all follow the one that needs the most."""
    control = plan.mesh.control
    with control.propagating_errors("prepare()"):
        predictor = _predictor(plan, optimizers, example, _taken(plan), like_a_gpu=False)
        decision = _decide(plan, predictor)
        too_much = predictor.room is not None and decision.memory.needed > predictor.room
        if too_much and (optimizers or not decision.memory.gradients):  # otherwise it may never be trained
            raise refusal(predictor, decision.way, decision.forecast.advice)
    result = _following(predictor.chooser, max(control.gather("prepare()", decision), key=lambda each: each.need))
    if result.forecast and result.forecast.advice:
        result.models[0].warnings.append(lack_of_room(result, result.forecast))
    return result


@without_collections()
def forecast(plan: Plan, optimizers: Sequence[Optimizer], example: Example, on_paper: bool = False) -> Plan:
    """Returns the plan that `fitted` would, with the peak of every engine, and refuses nothing.

    A plan `on_paper` is for empty GPUs that are not here, and also has the largest batches.
    """
    here = torch.accelerator.current_accelerator(check_available=True)
    like_a_gpu = on_paper and plan.options.device != "cpu" and not (here and here.type == plan.device.type)
    predictor = _predictor(plan, optimizers, example, 0 if on_paper else _taken(plan), like_a_gpu)
    decision = _decide(plan, predictor)
    result, plain = _following(predictor.chooser, decision), _plain_way(plan, predictor, decision.way.recomputed)
    size, largest = batch_size_of(example.batch), {}
    for capabilities in predictor.chooser.able():
        way = replace(plain, capabilities=capabilities)
        is_chosen = capabilities == result.capabilities
        result.alternatives[capabilities.label] = (
            decision.memory if is_chosen else predictor.memory(with_room_spent(predictor, way))
        )
        if on_paper and size and (found := largest_batch(predictor, way, size)) is not None:
            largest[capabilities.label] = found
    result.forecast = replace(decision.forecast, like_a_gpu=like_a_gpu, largest_batches=largest)
    return result


def _predictor(
    plan: Plan, optimizers: Sequence[Optimizer], example: Example, taken: int, like_a_gpu: bool
) -> Predictor:
    if len(plan.models) != 1:
        raise ShardwrightError(
            f"example= is for one model, and this call has {len(plan.models)} that are not prepared yet.",
            "Prepare the others first, in a call of their own. The memory that they hold is then counted.",
        )
    if not tensors_in(example.batch, objects=True):
        raise ShardwrightError(
            f"example= is a {type(example.batch).__name__} without tensors.",
            "Give one micro-batch as the model takes it, such as next(iter(loader)).",
        )
    if plan.models[0].keeps_device_map and len({info.tensor.device for info in plan.models[0].tensors}) > 1:
        raise ShardwrightError(
            "example= predicts the peak of one device, and the model's device map spreads it over several.",
            "Leave out example=, or load the model without device_map.",
        )
    return Predictor(
        Chooser(plan.models, plan.options, plan.mesh.world, ENGINES), optimizers, example, taken, like_a_gpu
    )


def _taken(plan: Plan) -> int:
    """Returns the bytes in use on the device, but for those of the model itself."""
    own = (info.tensor for model in plan.models for info in model.tensors if info.tensor.device == plan.device)
    return max(in_use(plan.device) - sum(tensor.numel() * tensor.element_size() for tensor in own), 0)


def _plain_way(plan: Plan, predictor: Predictor, recomputed: tuple[str, ...]) -> Way:
    options = plan.options
    return Way(
        capabilities=plan.capabilities,
        recomputed=recomputed,
        reshard=dict.fromkeys(predictor.model.reshard, "forward" if options.reshard == "auto" else options.reshard),
        chunked_loss=options.chunked_loss,
        offload=options.offload,
        accumulate=predictor.example.accumulate or options.accumulate,
        context=options.context_parallel,
    )


def _decide(plan: Plan, predictor: Predictor) -> _Decision:
    plain = _plain_way(plan, predictor, predictor.model.recomputed)
    engines = predictor.chooser.candidates() if plan.options.engine == "auto" else [plan.capabilities]
    way, reason = choose(predictor, plain, engines)
    timeline = predictor.timeline(way)
    told = Forecast(
        outputs=timeline.outputs, taken=predictor.taken, estimates=(*timeline.estimates, *predictor.estimates)
    )
    if predictor.shortfall(way) > 0:
        told = replace(told, advice=advice(predictor, way))
    need = predictor.memory(plain).needed + predictor.taken
    return _Decision(need, way, reason or plan.reason, predictor.memory(way), told)


def _following(chooser: Chooser, decision: _Decision) -> Plan:
    (model,), way = chooser.models, decision.way
    model.recomputed, model.reshard = way.recomputed, dict(way.reshard)
    capabilities = ENGINES[ENGINES.index(way.capabilities)]
    plan = placed(chooser, chooser.plan_for(capabilities, decision.reason))
    return replace(plan, memory=decision.memory, forecast=decision.forecast)
