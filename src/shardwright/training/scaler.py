"""`backward`, and the loss scale that fp16 needs."""

import math
import numbers
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.engines import backward as passes
from shardwright.engines.base import live
from shardwright.errors import ShardwrightError


@dataclass(eq=False)
class Scaler:
    """torch's schedule. It is shared, because one backward pass can feed several optimizers."""

    scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    good_steps: int = 0

    def get_scale(self) -> float:
        """As torch's, for scripts that log `accelerator.scaler`."""
        return self.scale

    def update(self, used: float, overflowed: bool) -> None:
        if used != self.scale:  # another optimizer has answered for this pass already
            return
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale *= self.backoff_factor
        elif self.good_steps >= self.growth_interval:
            self.scale, self.good_steps = self.scale * self.growth_factor, 0


_shared: "weakref.ref[Scaler] | None" = None


def shared_scaler() -> Scaler:
    """It lasts as long as an optimizer holds it."""
    global _shared
    scaler = (_shared() if _shared else None) or Scaler()
    _shared = weakref.ref(scaler)
    return scaler


def backward(loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
    """`loss.backward()`, scaled under fp16.

    `weight` is the number of tokens (or samples) that this mean loss is over. The step then uses the
    weighted mean over all ranks and micro-batches, which is the gradient of the one large batch.
    """
    run_backward(loss, weight, {})


def run_backward(loss: torch.Tensor, weight: Any, arguments: dict[str, Any]) -> None:
    if not isinstance(loss, torch.Tensor):
        raise ShardwrightError(f"backward() takes a loss tensor, not a {type(loss).__name__}.")
    if isinstance(weight, torch.Tensor) and weight.numel() == 1:
        weight = weight.detach().reshape(())
    elif weight is not None and not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
        raise ShardwrightError(f"backward(weight={weight!r}) is not valid.", "Use one number, 0 or more.")
    scaler = _shared() if _shared else None
    if scaler or weight is not None:
        for engine in live:
            engine.watch.start()
        loss = loss.float() * (scaler.scale if scaler else 1.0) * (1.0 if weight is None else weight)
    passes.recover()
    passes.current.scale, passes.current.weight = scaler.scale if scaler else 1.0, weight
    try:
        loss.backward(**arguments)
    finally:
        passes.current.scale = passes.current.weight = None
