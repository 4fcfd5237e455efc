"""What one traced forward and backward pass allocates, apart from any engine."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from shardwright.planning.tensor_info import TensorInfo


class Event(Enum):
    """A point at which an engine may gather, free or reduce something."""

    START = auto()
    ENTER = auto()  # a module's forward begins, also when it is recomputed
    LEAVE = auto()
    LOSS = auto()  # the model has returned
    BACKWARD = auto()
    ENTER_BACKWARD = auto()  # a gradient has reached a module's output
    LEAVE_BACKWARD = auto()  # and its input
    GRADIENT = auto()  # a weight has its gradient, which from here on is the engine's
    END = auto()


class Span(NamedTuple):
    """The time from one event to the next, and the bytes of activations and temporaries in it."""

    event: Event
    fqn: str  # of the module
    weight: TensorInfo | None  # whose gradient it is
    in_backward: bool
    start: int
    high: int
    # The same without autocast's copies of weights, which an engine that gathers in 16 bits never makes.
    start_narrowed: int
    high_narrowed: int


@dataclass(frozen=True, kw_only=True)
class Timeline:
    spans: list[Span]
    outputs: int  # bytes of what the model returns beside its loss
    estimates: tuple[str, ...]  # sentences on what the trace could not see

    def activations(self, narrowed: bool) -> int:
        return max(span.high_narrowed if narrowed else span.high for span in self.spans)

    def kept_by(self, blocks: tuple[str, ...]) -> dict[str, int]:
        """Returns the bytes that each block's forward leaves behind for the backward pass."""
        kept = dict.fromkeys(blocks, 0)
        for span in self.spans:
            if span.event is Event.LOSS:
                break
            if span.fqn in kept and span.event in (Event.ENTER, Event.LEAVE):
                kept[span.fqn] += span.start if span.event is Event.LEAVE else -span.start
        return kept

    def runs_like(self, other: "Timeline") -> bool:
        return [span[:3] for span in self.spans] == [span[:3] for span in other.spans]


class Temporaries(NamedTuple):
    """What an optimizer's step allocates and frees again, in bytes for each byte of weight."""

    for_each: float  # tensor of a group at once, as a foreach step does
    for_one: float  # tensor at a time

    def of(self, sizes: list[int]) -> int:
        """A loop over tensors has two temporaries of one tensor's size at most, and any more are of the one before."""
        largest, second, *_ = *sorted(sizes, reverse=True), 0
        return int(self.for_each * sum(sizes) + min(self.for_one, 2) * largest + max(self.for_one - 2, 0) * second)
