"""`backward`: multiplies a loss by its weight and by fp16's scale, and says so to the pass that follows."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardwright._compat.autograd import leaf_of
from shardwright.distributed.progress import BACKWARD, tracker
from shardwright.engines.base import all_engines, param_info_of
from shardwright.errors import ShardwrightError
from shardwright.step import backward as passes
from shardwright.step.backward import LossScaling
from shardwright.step.gradients import STATE, GradientState, state_of
from shardwright.step.scaler import common_scale

# Tensors outside every prepared model, whose gradient came from a multiplied loss. Nothing divides it.
multiplied_outside: WeakIdKeyDictionary = WeakIdKeyDictionary()


def backward(loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
    """Runs `loss.backward()`, with the loss scaled under fp16.

    Args:
        loss: This rank's mean loss over one micro-batch.
        weight: The number of tokens (or samples) that the mean is over. The step then uses the weighted mean over all
            ranks and micro-batches, which is the gradient of the one large batch. A loss of weight 0 adds nothing,
            even if it is NaN.

    Example:
        sw.backward(model(**batch).loss, weight=(batch["labels"] != -100).sum())
    """
    run_backward(loss, weight, {})


def run_backward(loss: torch.Tensor, loss_weight: Any, arguments: dict[str, Any]) -> None:
    if not isinstance(loss, torch.Tensor):
        raise ShardwrightError(f"backward() takes a loss tensor, not a {type(loss).__name__}.")
    weightless: bool | torch.Tensor = False
    if isinstance(loss_weight, torch.Tensor) and loss_weight.numel() == 1:
        loss_weight = loss_weight.detach().reshape(())
        weightless = bool(loss_weight == 0) if loss_weight.is_cpu else loss_weight == 0
    elif isinstance(loss_weight, numbers.Real) and 0 <= float(loss_weight) < math.inf:
        weightless = float(loss_weight) == 0
    elif loss_weight is not None:
        raise ShardwrightError(f"backward(weight={loss_weight!r}) is not valid.", "Use one number, 0 or more.")
    passes.recover()
    scale = 1.0
    if loss_weight is not None or any(state_of(engine).has_scaler for engine in all_engines):
        reach = _reach_of(loss)
        scale = common_scale({window.scaler for state in reach.states for window in state.windows if window.scaler})
        if scale != 1 or loss_weight is not None:
            multiplied_outside.update(dict.fromkeys(reach.outside, True))
            loss = loss.float() * scale * (1.0 if loss_weight is None else loss_weight)
    try:
        with passes.scaled(LossScaling(scale, loss_weight, weightless)):
            loss.backward(**arguments)
    except BaseException as error:
        tracker.fail(BACKWARD, error)
        raise


@dataclass
class _Reach:
    """Where a loss's gradients will go."""

    states: set[GradientState] = field(default_factory=set)  # of the prepared models
    outside: list[torch.Tensor] = field(default_factory=list)  # leaves that are in no prepared model


def _reach_of(loss: torch.Tensor) -> _Reach:
    """Walks the loss's graph. Every model is hooked first, so that whatever the pass reaches can be divided again."""
    for engine in all_engines:
        state_of(engine).watch()
    reach, pending, seen = _Reach(), [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [child for child, _ in node.next_functions]
        # A model's outputs are marked as its parameters are, since reentrant checkpointing hides those from the graph.
        reference = node.metadata.get(STATE)  # type: ignore[attr-defined]
        if reference and (state := reference()) is not None:
            reach.states.add(state)
        elif (leaf := leaf_of(node)) is not None:
            info = param_info_of(leaf)
            if info and info.engine.capabilities.one_process:  # cast and cast back, which took our hook off
                state_of(info.engine).attach(info, leaf)
                reach.states.add(state_of(info.engine))
            else:
                reach.outside.append(leaf)
    return reach
