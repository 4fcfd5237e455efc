"""`backward`: multiplies a loss by its weight and by fp16's scale, and says so to the pass that follows."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardwright.distributed.progress import BACKWARD, tracker
from shardwright.engines.base import all_engines, param_info_of
from shardwright.errors import ShardwrightError
from shardwright.step import backward as passes
from shardwright.step.backward import LossScaling
from shardwright.step.gradients import PRECISION, state_of
from shardwright.step.scaler import current_scaler

# Tensors outside every prepared model, whose gradient came from a multiplied loss. Nothing divides it.
multiplied_outside: WeakIdKeyDictionary = WeakIdKeyDictionary()


def backward(loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
    """`loss.backward()`, scaled under fp16.

    `weight` is the number of tokens (or samples) that this mean loss is over. The step then uses the
    weighted mean over all ranks and micro-batches, which is the gradient of the one large batch. A loss of
    weight 0 adds nothing, even if it is NaN.
    """
    run_backward(loss, weight, {})


def run_backward(loss: torch.Tensor, weight: Any, arguments: dict[str, Any]) -> None:
    if not isinstance(loss, torch.Tensor):
        raise ShardwrightError(f"backward() takes a loss tensor, not a {type(loss).__name__}.")
    weightless: bool | torch.Tensor = False
    if isinstance(weight, torch.Tensor) and weight.numel() == 1:
        weight = weight.detach().reshape(())
        weightless = bool(weight == 0) if weight.is_cpu else weight == 0
    elif isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf:
        weightless = float(weight) == 0
    elif weight is not None:
        raise ShardwrightError(f"backward(weight={weight!r}) is not valid.", "Use one number, 0 or more.")
    passes.recover()
    scaler, scale = current_scaler(), 1.0
    if scaler or weight is not None:
        for engine in all_engines:
            state_of(engine).watch()
        reach = _reach_of(loss)
        for leaf in reach.outside:
            record = param_info_of(leaf)
            if (
                record is not None and record.engine.capabilities.one_process
            ):  # cast and cast back, which took our hook off
                state_of(record.engine).attach(record, leaf)
                reach.fp16 = reach.fp16 or record.engine.options.precision == "fp16"
        if scaler and reach.fp16:
            scale = scaler.scale
        if scale != 1 or weight is not None:
            multiplied_outside.update(dict.fromkeys(reach.outside, True))
            loss = loss.float() * scale * (1.0 if weight is None else weight)
    try:
        with passes.scaled(LossScaling(scale, weight, weightless)):
            loss.backward(**arguments)
    except BaseException as error:
        tracker.fail(BACKWARD, error)
        raise


@dataclass
class _Reach:
    """Where a loss's gradients will go."""

    fp16: bool = False  # to a model that was prepared with precision="fp16"
    outside: list[torch.Tensor] = field(default_factory=list)  # to these leaves, which are in no prepared model


def _reach_of(loss: torch.Tensor) -> _Reach:
    reach, pending, seen = _Reach(), [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [child for child, _ in node.next_functions]
        # A model's outputs are marked as its weights are, since reentrant checkpointing hides those from the graph.
        if precision := node.metadata.get(PRECISION):  # type: ignore[attr-defined]
            reach.fp16 = reach.fp16 or precision == "fp16"
        elif (leaf := getattr(node, "variable", None)) is not None:
            reach.outside.append(leaf)
    return reach
