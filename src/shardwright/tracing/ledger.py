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

    def allocate(self, nbytes: int) -> Entry:
        entry = Entry(nbytes)
        self.lines.append((entry, 1))
        return entry

    def free(self, entry: Entry) -> None:
        if not entry.is_freed:
            entry.is_freed = True
            self.lines.append((entry, -1))

    def free_before(self, operand: Entry, result: Entry) -> None:
        """Has an operand that was just freed make room for the result, as if the operator had run in place."""
        recent = self.lines[-8:]
        if (result, 1) in recent and (operand, -1) in recent:
            recent.remove((operand, -1))
            recent.insert(recent.index((result, 1)), (operand, -1))
            self.lines[-8:] = recent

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
