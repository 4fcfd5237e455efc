"""Where the prepared loaders are, so that a window can close on the last micro-batch of the training loader.

A script may split each batch into several micro-batches, or fetch batches ahead of the one that it trains on. So the
loader's last batch being out is not enough. `EpochEnd` looks for that batch among the model's inputs, and where the
script has made other tensors of it, counts how steps and batches have kept pace so far.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in

_RECENT = 8  # batches that can be recognized among a model's inputs
_clock = itertools.count(1)
_latest: "weakref.WeakKeyDictionary[object, list[Cursor]]" = weakref.WeakKeyDictionary()  # by loader
observing: list["Cursor"] = []  # those that are told of every forward pass
_lock = threading.Lock()  # a prefetching thread may be the one that iterates


class Cursor:
    """One pass over a prepared loader."""

    def __init__(self, loader: object, observe: bool = False) -> None:
        self.loader = weakref.ref(loader)
        self.thread = threading.get_ident()
        self.open = True
        self.given = 0  # batches so far
        self.step_calls = 0  # micro-steps on it, by optimizers that may defer or skip theirs
        self.moved = 0  # when it gave the newest
        self.last = False  # the newest is the epoch's last
        self.forwards: set[bool] = set()  # whether each was for training
        if observe:
            observing.append(self)
        self.recent: deque[list[weakref.ref[torch.Tensor]]] = deque(maxlen=_RECENT)  # batches, the newest first
        with _lock:
            _latest[loader] = [*(cursor for cursor in _latest.get(loader, ()) if cursor.open), self]

    def advance(self, batch: object, last: bool) -> None:
        self.recent.appendleft([weakref.ref(tensor) for tensor in tensors_in(batch)])
        self.thread, self.moved = threading.get_ident(), next(_clock)
        self.given += 1
        self.last = last

    def close(self) -> None:
        self.open = False
        if self in observing:
            observing.remove(self)

    def note_forward(self, training: bool) -> None:
        self.forwards.add(training)

    def was_evaluation(self) -> bool:
        """Whether models have been evaluated during the pass, and none has been called to train."""
        return self.forwards == {False}


class _Fed(NamedTuple):
    """What a model has been given of a cursor's batches."""

    batch: int  # from 1
    rows: str  # "all", "the first" or "the last"


def _cursors() -> list[Cursor]:
    with _lock:
        return [cursor for cursors in _latest.values() for cursor in cursors]


class EpochEnd:
    """Tells one optimizer whether its next micro-step is the last of the training loader's epoch."""

    def __init__(self, loaders: Sequence[object]) -> None:
        self.loaders = [weakref.ref(loader) for loader in loaders]  # those that were prepared with the optimizer
        self.thread = threading.get_ident()
        self.since = 0  # when the last micro-step was
        self.splits = 0  # the most micro-steps that a batch has taken; 0 until one is over
        self.slices = False  # the model has been given the last rows of a batch by themselves
        self.fed: dict[Cursor, _Fed] = {}  # since the last micro-step

        self.cursor: Cursor | None = None  # the training loader's, at the last micro-step
        self.calls = 0  # micro-steps in its pass
        self.given = 0  # its count of batches at the last of them
        self.repeats = 0  # micro-steps since that count changed
        self.ahead = 0  # batches that the script fetches ahead
        self.was_open = False
        self.closed_short = False

    def training_cursor(self) -> Cursor | None:
        """Of those that gave a batch since the last micro-step: the known one, else one that was prepared with the
        optimizer, else the latest. An evaluation loop has ended by the time of a step, so it is never among them."""

        def preference(cursor: Cursor) -> tuple[bool, int, int]:
            order = self.loaders.index(cursor.loader) if cursor.loader in self.loaders else len(self.loaders)
            return cursor is not self.cursor, order, -cursor.moved

        known = self.cursor
        if known is not None and self.has_fetched_the_rest(known):
            return known
        moved = [c for c in _cursors() if c.moved > self.since and (c.open or self.is_threaded(c))]
        return min(moved, key=preference, default=known if known is not None and known.open else None)

    def has_fetched_the_rest(self, known: Cursor) -> bool:
        """Whether the pass has given all its batches, and the script is still working them off."""
        if not (known.last and (self.ahead or self.is_threaded(known))):
            return False
        if self.remaining(known) <= 0 and known not in self.fed:
            return False
        return not any(cursor.open and cursor is not known and cursor.loader == known.loader for cursor in _cursors())

    def is_inside_epoch(self) -> bool:
        return self.cursor is not None and self.cursor.open and not self.cursor.last

    def has_ended_since_step(self) -> bool:
        return self.cursor is not None and self.was_open and not self.cursor.open

    def is_threaded(self, cursor: Cursor) -> bool:
        return cursor.thread != self.thread

    def remaining(self, cursor: Cursor) -> int:
        """The micro-steps that are left once the cursor has given its last batch, with the next."""
        known = cursor is self.cursor
        if self.is_threaded(cursor):  # how far a thread is ahead differs from rank to rank
            return cursor.given - (self.calls if known else 0)
        ahead = self.ahead if known else self.ahead_at_first_step(cursor)
        done = self.repeats if known and cursor.given == self.given else 0
        return max(self.splits_so_far(cursor), 1) * (ahead + 1) - done

    def ahead_at_first_step(self, cursor: Cursor) -> int:
        """Batches before the one that the model got were skipped, as on a resume by hand."""
        return cursor.given - (self.fed[cursor].batch if cursor in self.fed else 1)

    def splits_so_far(self, cursor: Cursor) -> int:
        is_over = cursor is self.cursor and cursor.given != self.given and not self.is_threaded(cursor)
        return max(self.splits, self.repeats) if is_over else self.splits

    def is_here(self) -> bool:
        cursor = self.training_cursor()
        if cursor is None or not cursor.last:
            return False
        if fed := self.fed.get(cursor):
            splits = self.splits_so_far(cursor)
            if fed.batch < cursor.given:
                return False
            if fed.rows != "all" and (self.slices or splits != 1):
                return fed.rows == "the last"
            if splits <= 1:
                return True
        return self.remaining(cursor) == 1

    def note_inputs(self, inputs: object) -> None:
        """Looks for a recent batch, or a slice of one, among the inputs of a forward pass."""
        self.thread = threading.get_ident()
        tensors = [tensor for tensor in tensors_in(inputs) if tensor.layout == torch.strided]
        for cursor in _cursors():
            if not self.is_threaded(cursor) and (fed := _find(tensors, cursor, self.fed.get(cursor))):
                self.fed[cursor] = fed
                self.slices = self.slices or fed.rows == "the last"

    def note_step(self, ends_short_window: bool) -> None:
        cursor = self.training_cursor()
        if self.closed_short and (cursor is self.cursor or (cursor is None and self.ahead)):
            raise ShardwrightError(
                "an accumulation window was closed on the loader's last batch, and that batch then took more "
                "micro-steps than any before it, so the window was closed too early.",
                "Split every batch into the same number of micro-batches, or let the loader give micro-batches.",
            )
        if cursor is not None and cursor is self.cursor:
            self.splits = self.splits_so_far(cursor)
            self.repeats = self.repeats + 1 if cursor.given == self.given else 1
            self.calls += 1
        elif cursor is not None:
            self.ahead, self.repeats, self.calls = self.ahead_at_first_step(cursor), 1, 1
        if cursor is not None:
            cursor.step_calls += 1
        self.cursor, self.given = cursor, cursor.given if cursor else 0
        self.was_open = cursor is not None and cursor.open and not self.is_threaded(cursor)
        self.since, self.fed, self.closed_short = next(_clock), {}, ends_short_window


def _find(tensors: list[torch.Tensor], cursor: Cursor, earlier: _Fed | None) -> _Fed | None:
    for age, references in enumerate(cursor.recent):
        batch = [tensor for reference in references if (tensor := reference()) is not None]
        found = {_rows(part, whole) for part in tensors for whole in batch}
        if earlier and earlier.batch == cursor.given - age:
            found.add(earlier.rows)
        if rows := next((rows for rows in ("the last", "the first", "all") if rows in found), None):
            return _Fed(cursor.given - age, rows)
    return None


def _rows(part: torch.Tensor, whole: torch.Tensor) -> str | None:
    """Which rows of `whole` are in `part`, if that is `whole` or a view of it."""
    if part is whole:
        return "all"
    if part._base is None or part._base is not (whole if whole._base is None else whole._base):
        return None
    if not (part.numel() and whole.dim() and whole.stride(0)):
        return None
    span = sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
    offset = part.storage_offset() - whole.storage_offset()
    first, last = offset // whole.stride(0), (offset + span) // whole.stride(0)
    if first < 0 or last >= len(whole):
        return None
    if last < len(whole) - 1:
        return "the first"
    return "the last" if first else "all"
