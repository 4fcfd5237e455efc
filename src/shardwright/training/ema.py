"""An exponential moving average of a model's weights, kept shard by shard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright.engines.boundary import engine_of
from shardwright.engines.weights import Weight
from shardwright.errors import ShardwrightError, listing
from shardwright.options.values import number
from shardwright.paths import shown
from shardwright.step.gradients import state_of


class EMA:
    """An fp32 average of the weights that train. It starts from their values now."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        engine = engine_of(model) if isinstance(model, nn.Module) else None
        if engine is None:
            raise ShardwrightError("EMA() needs a prepared model.", "Build it after prepare().")
        if not 0 <= number("decay", decay) <= 1:
            raise ShardwrightError(f"decay={decay!r} is not valid.", "Use a number from 0 to 1.")
        self.decay = float(decay)
        engine.follow_changes()
        self._engine, self._applied = engine, False
        self._averages = {
            weight: weight.engine.part(weight).to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            for weight in self._trained()
        }
        self._revision = engine.revision

    def _trained(self) -> list[Weight]:
        engine = self._engine
        added = [weight for weight in engine.borrowed if weight.engine.adopter and weight.trains]
        return [*engine.trained, *added]

    @torch.no_grad()
    def update(self) -> None:
        """Moves the average towards the weights, unless the last `opt.step()` was deferred or skipped."""
        self._require_own_weights("update()")
        self._require_same_model()
        windows: list[Any] = state_of(self._engine).windows
        windows = [window for window in windows if not window.idle] or windows
        if windows and all(window.waiting for window in windows):
            return
        for weight, average in self._averages.items():
            average.lerp_(weight.engine.part(weight).to(average.dtype), 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block the model has the averaged weights. With sharded weights, all ranks enter it."""
        self._require_own_weights("applied()")
        own = {weight: weight.engine.part(weight).clone() for weight in self._averages}
        self._write(self._averages)
        self._applied = True
        try:
            yield
        finally:
            self._applied = False
            self._write(own)

    def _write(self, values: dict[Any, torch.Tensor]) -> None:
        with self._engine.editing(), torch.no_grad():
            for weight, value in values.items():
                weight.engine.part(weight).copy_(value)

    def _require_same_model(self) -> None:
        self._engine.follow_changes()
        if self._engine.revision != self._revision:
            if new := [shown(weight.path) for weight in self._trained() if weight not in self._averages]:
                raise ShardwrightError(f"{listing(new)}: added after this EMA was built.", "Build it again.")
            self._revision = self._engine.revision

    def _require_own_weights(self, call: str) -> None:
        if self._applied:
            raise ShardwrightError(f"{call} was called inside EMA.applied().", "Call it outside that block.")
