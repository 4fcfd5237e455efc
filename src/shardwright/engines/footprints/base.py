"""An engine's *footprint*: what it holds on a device as a traced step goes on, beside shards and optimizer state."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.options import Options
from shardwright.planning.plan import Memory, ModelPlan
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.timeline import Event, Span, Timeline


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One way to run a model."""

    model: ModelPlan
    options: Options
    shards: int  # the ranks that split one copy
    memory: Memory  # without activations
    groups: Mapping[TensorInfo, str]  # the block that gathers each sharded weight
    # These count in place of the model's and the options' own.
    reshard: Mapping[str, str]
    offload: str | None
    accumulate: int


class Load(NamedTuple):
    """The bytes that a rank holds at one time, beside its weights and optimizer state."""

    span: Span
    gradients: int
    buffers: int  # gathered weights, and what collectives send and receive
    activations: int

    @property
    def total(self) -> int:
        return self.gradients + self.buffers + self.activations


class Footprint:
    """That of one process. A subclass keeps `gradients` and `buffers` up to date as it is told of each event."""

    gathers_narrowed = False  # so that autocast copies no weight

    def __init__(self, setting: Setting) -> None:
        self.setting, self.shards = setting, setting.shards
        self.trained = [info for info in setting.model.tensors if info.trains]
        self.full_gradients = sum(info.nbytes for info in self.trained)
        self.gradients = self.buffers = 0
        self.is_first = self.is_last = True  # micro-batch of its window
        self.arrived: set[TensorInfo] = set()  # in this backward pass

    def loads(self, timeline: Timeline) -> Iterator[Load]:
        """Goes through a window of a run that is under way. All micro-batches between its first and last are alike."""
        count = min(self.setting.accumulate, 3)
        self.begin_window(timeline)
        for number in range(count):
            self.is_first, self.is_last, self.arrived = number == 0, number == count - 1, set()
            for span in timeline.spans:
                start, high = (
                    (span.start_narrowed, span.high_narrowed) if self.gathers_narrowed else (span.start, span.high)
                )
                if briefly := self.follow(span):
                    yield Load(span, self.gradients, self.buffers + briefly, start)
                yield Load(span, self.gradients, self.buffers, high)

    def follow(self, span: Span) -> int:
        """Returns the bytes that the engine needs while it handles the event, beyond what it holds afterwards."""
        if span.weight is not None and span.weight not in self.arrived:
            self.arrived.add(span.weight)
            return self.on_gradient(span.weight)
        return self.end_backward() if span.event is Event.END and self.arrived else 0

    def begin_window(self, timeline: Timeline) -> None:
        pass

    def on_gradient(self, info: TensorInfo) -> int:
        self.gradients += info.nbytes if self.is_first else 0
        return 0

    def end_backward(self) -> int:
        return 0

    def stepped(self) -> dict[TensorInfo, int]:
        """Returns the bytes of each tensor that the optimizer of the fullest rank steps."""
        return {info: info.nbytes for info in self.trained}
