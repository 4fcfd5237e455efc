"""Traces the temporaries of an optimizer's step, on a twin that holds a few ghosts."""

from typing import Any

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


def temporaries_of(
    optimizer: Optimizer, group: dict[str, Any], needs: OptimizerRequirements, device: torch.device, like_a_gpu: bool
) -> Temporaries | None:
    """Returns None for a step that needs real tensors."""
    if needs.failure or needs.raw_memory or needs.communicates or has_handle(optimizer):
        return None
    streams = rng.capture(device)
    try:
        with choosing_foreach(Ghost, on_cpu=like_a_gpu):
            few, many = (_added_by_step(optimizer, group, count, device) for count in (_FEW, _MANY))
    except Exception:
        return None
    finally:
        rng.restore(streams, device)
    for_each = max((many - few) / (_MANY - _FEW), 0)
    return Temporaries(for_each=round(for_each, 2), for_one=round(max(few - _FEW * for_each, 0), 2))


def _added_by_step(optimizer: Optimizer, group: dict[str, Any], count: int, device: torch.device) -> float:
    """Returns the most that a second step adds to the state of the first, in units of one weight."""
    form, ledger = Layout.dense(_SHAPE, torch.float32, device), Ledger()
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
    return (last.high - last.start) / form.nbytes
