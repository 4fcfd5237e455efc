"""An exponential moving average of a model's weights, kept shard by shard."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardwright.engines.base import ParamInfo
from shardwright.engines.boundary import engine_of
from shardwright.errors import ShardwrightError, listing
from shardwright.options.values import number
from shardwright.paths import display_path
from shardwright.step.window import windows_of


class EMA:
    """An exponential moving average, in fp32, of the weights that train. It starts from their values now.

    Args:
        model: A prepared model. Each rank averages only its own shards.
        decay: The share of the average that each update keeps, from 0 to 1.

    Example:
        ema = sw.EMA(model, 0.999)
        ema.update()  # after each opt.step()
        with ema.applied():
            evaluate(model)
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        engine = engine_of(model) if isinstance(model, nn.Module) else None
        if engine is None:
            raise ShardwrightError("EMA() needs a prepared model.", "Build it after prepare().")
        if not 0 <= number("decay", decay) <= 1:
            raise ShardwrightError(f"decay={decay!r} is not valid.", "Use a number from 0 to 1.")
        self.decay = float(decay)
        engine.changes.follow()
        self._engine, self._applied = engine, False
        self._averages = {
            info: info.engine.local_shard(info).to(torch.promote_types(info.dtype, torch.float32), copy=True)
            for info in self._trained()
        }
        self._revision = engine.revision

    def _trained(self) -> list[ParamInfo]:
        engine = self._engine
        added = [info for info in engine.borrowed if info.engine.adopter and info.trains]
        return [*engine.trained, *added]

    @torch.no_grad()
    def update(self) -> None:
        """Moves the average towards the weights, unless the last `opt.step()` was deferred or skipped.

        Example:
            opt.step()
            ema.update()
        """
        self._require_own_weights("update()")
        self._require_same_model()
        windows = windows_of(self._engine)
        windows = [window for window in windows if not window.idle] or windows
        if windows and all(window.waiting for window in windows):
            return
        for info, average in self._averages.items():
            average.lerp_(info.engine.local_shard(info).to(average.dtype), 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the model the averaged weights for the length of a block. With sharded weights, all ranks enter it.

        Example:
            with ema.applied():
                sw.export(model, "averaged")
        """
        self._require_own_weights("applied()")
        own = {info: info.engine.local_shard(info).clone() for info in self._averages}
        self._write(self._averages)
        self._applied = True
        try:
            yield
        finally:
            self._applied = False
            self._write(own)

    def _write(self, values: dict[ParamInfo, torch.Tensor]) -> None:
        with self._engine.editing(), torch.no_grad():
            for info, value in values.items():
                info.engine.local_shard(info).copy_(value)

    def _require_same_model(self) -> None:
        self._engine.changes.follow()
        if self._engine.revision != self._revision:
            if new := [display_path(info.path) for info in self._trained() if info not in self._averages]:
                raise ShardwrightError(f"{listing(new)}: added after this EMA was built.", "Build it again.")
            self._revision = self._engine.revision

    def _require_own_weights(self, call: str) -> None:
        if self._applied:
            raise ShardwrightError(f"{call} was called inside EMA.applied().", "Call it outside that block.")
