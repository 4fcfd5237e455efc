"""An *iteration* is one `iter()` of a prepared loader. It has its own order and position, whatever it is used for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from shardwright.data.randomness import capture_samplers, restore_samplers
from shardwright.data.sharder import LocalBatch
from shardwright.distributed.rng import Streams
from shardwright.step.iterations import IterationRecord


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    """Where a loader is in its epochs, as a checkpoint holds it."""

    epoch: int = 0
    start_state: dict[str, Any] | None = None  # the random state with which the epoch began; None between epochs
    position: int = 0
    snapshot: Any = None  # the state of a stream that can resume by itself
    in_loop: bool = False  # the previous epoch's last batch is out, and its `for` loop has yet to end


@dataclass(eq=False, kw_only=True)
class Iteration:
    """The order and the position of one iteration, and what is known so far of its use."""

    loader: DataLoader[Any]
    streams: Streams
    epoch: int
    start_state: dict[str, Any]  # the state of `streams` under "random", and the samplers' under "own"
    grad: bool  # gradients were enabled when it began
    in_for_loop: bool  # a `for` statement is taking its batches
    record: IterationRecord = field(init=False)  # what optimizers see of it
    resumed: bool = False
    is_evaluation: bool = False  # it began as one, with an order that training does not draw from
    position: int = 0
    snapshot: Any = None
    seed: int = 0
    head: list[Any] = field(default_factory=list)  # the first items of its order, which padding repeats
    samplers_before: dict[str, Any] = field(default_factory=dict)  # the samplers' state as it found it
    sampler_state: dict[str, Any] | None = None  # their state as it left it, while they hold another iteration's
    local: LocalBatch | None = None  # the items of `batch`
    batch: Any = None  # the newest, on the host
    yielded: int = 0  # batches
    yielded_at: int = 0  # the timestamp of the newest
    trained: bool = False
    ended: bool = False  # it has nothing more to give to this epoch
    exhausted: bool = False  # it was followed to its end
    used_up: bool = False  # it was resumed, and has left nothing of its epoch to train on
    closed: bool = False

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Runs samplers and streams with this iteration's random state."""
        with self.streams.drawing():
            if self.sampler_state is None:
                yield
                return
            outer = capture_samplers(self.loader)
            restore_samplers(self.loader, self.sampler_state)
            try:
                yield
            finally:
                self.sampler_state = capture_samplers(self.loader)
                restore_samplers(self.loader, outer)

    @property
    def is_peek(self) -> bool:
        return self.yielded <= 1 and not self.exhausted and not self.trained

    def point(self) -> ResumePoint:
        """Returns the point just after its newest batch."""
        if self.ended:
            in_loop = self.in_for_loop and not self.closed and not self.exhausted
            return ResumePoint(epoch=self.epoch + 1, in_loop=in_loop)
        return ResumePoint(
            epoch=self.epoch, start_state=self.start_state, position=self.position, snapshot=self.snapshot
        )
