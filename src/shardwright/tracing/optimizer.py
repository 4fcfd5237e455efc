"""Traces the temporaries of an optimizer's step, on a twin that holds a few ghosts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from shardwright._compat.dispatch import mark_as_parameter
from shardwright._compat.optimizers import choosing_foreach, step_without_hooks
from shardwright.distributed import rng
from shardwright.planning.optimizers import OptimizerRequirements
from shardwright.planning.timeline import Event, Temporaries
from shardwright.planning.twin import has_handle, twin_of
from shardwright.tracing.ghosts import Allocation, Ghost, Layout
from shardwright.tracing.ledger import Ledger
from shardwright.tracing.operators import Operators

_SHAPE, _FEW, _MANY = (256, 256), 3, 6


class StepCost(NamedTuple):
    temporaries: Temporaries
    # Bytes of state for each byte of weight, by the weight's shape. It is empty where the shape makes no difference.
    state: dict[torch.Size, float]


def cost_of(
    optimizer: Optimizer, group: dict[str, Any], needs: OptimizerRequirements, device: torch.device, like_a_gpu: bool
) -> StepCost | None:
    """Returns None for a step that needs real tensors."""
    if needs.failure or needs.raw_memory or needs.communicates or has_handle(optimizer):
        return None
    shapes = set() if needs.elementwise else {param.shape for param in group["params"] if param.numel()}
    usual = max(shapes, key=torch.Size.numel, default=_SHAPE)
    streams = rng.capture(device)
    try:
        with choosing_foreach(Ghost, on_cpu=like_a_gpu):
            few, many = (_second_step(optimizer, group, usual, count, device)[1] for count in (_FEW, _MANY))
            state = {shape: _second_step(optimizer, group, shape, 1, device)[0] for shape in shapes}
    except Exception:
        return None
    finally:
        rng.restore(streams, device)
    for_each = max((many - few) / (_MANY - _FEW), 0)
    return StepCost(Temporaries(for_each=round(for_each, 2), for_one=round(max(few - _FEW * for_each, 0), 2)), state)


def _second_step(
    optimizer: Optimizer, group: dict[str, Any], shape: Sequence[int], count: int, device: torch.device
) -> tuple[float, float]:
    """Returns the state that it starts from, and the most that it adds to that, in units of one weight."""
    form, ledger = Layout.dense(shape, torch.float32, device), Ledger()
    weights: list[Any] = [Ghost.make(form, Allocation()).requires_grad_() for _ in range(count)]
    for weight in weights:
        mark_as_parameter(weight)
    twin = twin_of(optimizer, group, weights)
    with Operators(ledger, device, {}):
        for _ in range(2):
            for weight in weights:
                weight.grad = Ghost.make(form, Allocation())
            ledger.mark(Event.END)
            step_without_hooks(twin)(twin)
    last = ledger.spans()[-1]
    return last.start / form.nbytes, (last.high - last.start) / form.nbytes
