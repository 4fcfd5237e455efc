"""A pass is one `iter()` of a prepared loader. It has its own order and position, whatever it turns out to be for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from shardwright.data.deal import Hand
from shardwright.data.randomness import capture_own, restore_own
from shardwright.distributed.rng import Streams


@dataclass(frozen=True)
class Place:
    """A point in a run, as a checkpoint holds it."""

    epoch: int = 0
    opened: dict[str, Any] | None = None  # the random state with which the epoch began; None between epochs
    position: int = 0
    snapshot: Any = None  # of a stream that can resume by itself
    in_loop: bool = False  # the previous epoch's last batch is out, and its `for` loop has yet to end


@dataclass(eq=False)
class Pass:
    loader: DataLoader[Any]
    streams: Streams
    epoch: int
    opened: dict[str, Any]
    grad: bool  # gradients were enabled when it began
    looped: bool  # a `for` statement is taking its batches
    resumed: bool = False
    aside: bool = False  # it began as an evaluation, with an order that training does not draw from
    position: int = 0
    snapshot: Any = None
    seed: int = 0
    opening: list[Any] = field(default_factory=list)  # the first items of its order, which padding repeats
    own_before: dict[str, Any] = field(default_factory=dict)  # the samplers' state as it found it
    own: dict[str, Any] | None = None  # the samplers' state as it left it, while they hold another
    hand: Hand | None = None
    batch: Any = None  # on the host
    given: int = 0  # batches
    moved: int = 0  # when it gave the last of them
    trained: bool = False
    ended: bool = False  # it has nothing more to give to this epoch
    exhausted: bool = False  # it was followed to its end
    spent: bool = False  # it was resumed with nothing left to train on
    closed: bool = False

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Runs samplers and streams with this pass's random state."""
        with self.streams.drawing():
            if self.own is None:
                yield
                return
            outer = capture_own(self.loader)
            restore_own(self.loader, self.own)
            try:
                yield
            finally:
                self.own = capture_own(self.loader)
                restore_own(self.loader, outer)

    @property
    def is_peek(self) -> bool:
        return self.given <= 1 and not self.exhausted and not self.trained

    def place(self) -> Place:
        if self.ended:
            return Place(epoch=self.epoch + 1, in_loop=self.looped and not self.closed and not self.exhausted)
        return Place(epoch=self.epoch, opened=self.opened, position=self.position, snapshot=self.snapshot)
