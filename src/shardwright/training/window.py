"""An optimizer's accumulation window: when its step is real, and what the gradients are divided by."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from shardwright.engines import backward
from shardwright.engines.base import Engine
from shardwright.engines.weights import Weight
from shardwright.errors import ShardwrightError
from shardwright.options import Options
from shardwright.runtime.world import World
from shardwright.training import cursors
from shardwright.training.scaler import shared_scaler
from shardwright.training.usage import Usage


class Window:
    def __init__(self, options: Options, here: World, loaders: list[Any]) -> None:
        self.options, self.here, self.size = options, here, options.accumulate
        self.loaders = [weakref.ref(loader) for loader in loaders]
        self.scaler = shared_scaler() if options.precision == "fp16" else None
        self.members: dict[Engine, Usage] = {}
        self.taken = 0  # deferred steps
        self.waiting = False  # the last step was deferred or skipped
        self.cursor: cursors.Cursor | None = None
        self.since = 0
        self.norm: torch.Tensor | None = None  # the last that was measured, before clipping
        self.told: Any = None  # a function that decides `will_step` in our place, and has divided the loss itself
        self.cleared()

    def hold(self, weights: list[Weight]) -> None:
        self.weights = weights
        by_engine: dict[Engine, list[Weight]] = {}
        for weight in weights:
            by_engine.setdefault(weight.engine, []).append(weight)
        for engine in by_engine.keys() - self.members.keys():
            engine.watch.references.append(weakref.ref(self))
        self.members = {engine: Usage(engine, members) for engine, members in by_engine.items()}
        if self.size > 1 or self.scaler:
            for engine in self.members:
                engine.watch.start()

    def weights_of(self, engine: Engine) -> list[Weight]:
        return self.members[engine].weights if engine in self.members else []

    @property
    def will_step(self) -> bool:
        if self.told:
            return bool(self.told())
        if self.taken + 1 >= self.size:
            return True
        cursor = cursors.training_cursor(self.since, self.cursor, self.loaders)
        return cursor is not None and cursor.last

    def cleared(self) -> None:
        """Starts afresh, unless a step is waiting for these gradients."""
        if not self.taken:
            self.kinds: set[str] = set()  # of backward pass: "plain", "scaled" or "weighted"
            self.weight: Any = 0.0  # this rank's sum
            self.total: float | None = None  # all ranks', once it has been exchanged
            self.scale = 1.0
            self.clipped = False

    def backward_ended(self) -> None:
        now = backward.current
        watches = [(engine.watch, usage) for engine, usage in self.members.items() if engine.watch.running]
        if any(len(w.references) == 1 or not w.arrived.isdisjoint(usage.indexes) for w, usage in watches):
            self.kinds.add("plain" if now.scale is None else "scaled" if now.weight is None else "weighted")
            self.weight = self.weight + (0.0 if now.weight is None else now.weight)
        if now.weight is not None:
            self.total = None
        self.scale = now.scale or 1.0
        # Already now, so that the user's own clipping and logging see the gradients that the step will use.
        if all(watch.sync for watch, _ in watches) and self.will_step:
            self.average(now.weight is not None)

    def average(self, weighted: bool = False) -> None:
        divisor = 1.0 if self.told else self.taken + 1.0
        if weighted or "weighted" in self.kinds:
            if self.total is None:
                total = torch.tensor(float(self.weight), dtype=torch.float64, device="cpu")
                if self.here.size > 1:
                    dist.all_reduce(total, group=self.here.peers.group)
                self.total = float(total)
            divisor = self.total / self.here.size or 1.0
        for engine, usage in self.members.items():
            engine.watch.rescale(usage.weights, 1 / divisor)

    def settle(self) -> None:
        """Makes the gradients those of the step: reduced, unscaled and averaged. It may be called again."""
        if backward.current.queued:
            backward.recover()
        if self.scaler and "plain" in self.kinds:
            raise ShardwrightError(
                "precision='fp16' needs a scaled loss, but loss.backward() was called directly.",
                "Call sw.backward(loss) instead.",
            )
        if "weighted" in self.kinds and len(self.kinds) > 1:
            raise ShardwrightError(
                "some of this step's backward passes had a weight and some had none.",
                "Pass weight= to every sw.backward() of the step, or to none.",
            )
        for engine, usage in self.members.items():
            engine.finish_gradients(usage.weights)
        if self.kinds or self.taken:
            self.average()

    def advance(self, real: bool) -> None:
        if self.size > 1:
            self.cursor, self.since = cursors.training_cursor(self.since, self.cursor, self.loaders), cursors.now()
        self.taken = 0 if real else self.taken + 1
        if real:
            for usage in self.members.values():
                usage.stepped()
            self.cleared()
