"""The record of a trace: each allocation and release on the device, in order, between the events of the step."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.timeline import Event, Span


@dataclass(eq=False, slots=True)
class Entry:
    """One allocation."""

    nbytes: int
    is_cast: bool = False  # autocast's copy of a weight, or that weight's widened gradient
    is_freed: bool = False


class _Mark(NamedTuple):
    event: Event
    fqn: str
    weight: TensorInfo | None


class Ledger:
    def __init__(self) -> None:
        self.lines: list[_Mark | tuple[Entry, int]] = [_Mark(Event.START, "", None)]
        self.made_up: dict[str, None] = {}  # an ordered set of the modules that have read a value that is not known
        self.running: list[str] = []  # the FQNs of the modules whose forward has begun
        self.latest = 0  # the line of the latest allocation
        self.replaceable: Entry | None = None  # if this is freed before the next, the latest has taken its memory

    def allocate(self, nbytes: int) -> Entry:
        entry = Entry(nbytes)
        self.latest, self.replaceable = len(self.lines), None
        self.lines.append((entry, 1))
        return entry

    def free(self, entry: Entry) -> None:
        if entry is self.replaceable:
            self.lines.insert(self.latest, (entry, -1))
            self.replaceable = None
        elif not entry.is_freed:
            self.lines.append((entry, -1))
        entry.is_freed = True

    def mark(self, event: Event, fqn: str = "", weight: TensorInfo | None = None) -> None:
        self.lines.append(_Mark(event, fqn, weight))

    def spans(self) -> list[Span]:
        rows: list[tuple[_Mark, bool, list[int]]] = []
        held = narrowed = 0
        in_backward = False
        for line in self.lines:
            if isinstance(line, _Mark):
                sizes = [held, held, narrowed, narrowed]
                in_backward = in_backward or line.event is Event.BACKWARD
                rows.append((line, in_backward, sizes))
                continue
            entry, sign = line
            held += sign * entry.nbytes
            narrowed += 0 if entry.is_cast else sign * entry.nbytes
            sizes[1], sizes[3] = max(sizes[1], held), max(sizes[3], narrowed)
        return [Span(*mark, backward, *sizes) for mark, backward, sizes in rows]
