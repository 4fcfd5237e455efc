"""The prepared loaders that are being iterated, so that a window can close on the training loader's last batch."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

_clock = itertools.count(1)
steps = 0  # calls of any prepared optimizer's `step`
active: "weakref.WeakSet[Cursor]" = weakref.WeakSet()


def now() -> int:
    return next(_clock)


@dataclass(eq=False)
class Cursor:
    loader: Any
    moved: int = 0  # when it gave its current batch
    last: bool = False

    def advance(self, last: bool) -> None:
        self.moved, self.last = now(), last
        active.add(self)

    def close(self) -> None:
        active.discard(self)


def training_cursor(since: int, known: Cursor | None, loaders: list[Any]) -> Cursor | None:
    """Of those that gave a batch since the last step: the known one, else one prepared with the optimizer, else the
    latest. An evaluation loop has ended by the time of a step, so it is never among them."""

    def preference(cursor: Cursor) -> tuple[bool, int, int]:
        order = next((index for index, loader in enumerate(loaders) if loader() is cursor.loader), len(loaders))
        return cursor is not known, order, -cursor.moved

    moved = [cursor for cursor in active if cursor.moved > since]
    return min(moved, key=preference, default=known if known in active else None)
