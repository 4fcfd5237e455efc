"""Where each pass over a prepared loader is, and which of its batches a model has been given."""

import itertools
import threading
import weakref
from collections import deque
from typing import NamedTuple

import torch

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
        self.rows = 0  # of the newest
        self.last = False  # the newest is the epoch's last
        self.forwards: set[bool] = set()  # whether each was for training
        if observe:
            observing.append(self)
        self.recent: deque[list[weakref.ref[torch.Tensor]]] = deque(maxlen=_RECENT)  # batches, the newest first
        with _lock:
            _latest[loader] = [*(cursor for cursor in _latest.get(loader, ()) if cursor.open), self]

    def advance(self, batch: object, last: bool) -> None:
        tensors = tensors_in(batch)
        self.recent.appendleft([weakref.ref(tensor) for tensor in tensors])
        self.rows = count_rows(tensors)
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


def all_cursors() -> list[Cursor]:
    """The open ones, and each loader's latest."""
    with _lock:
        return [cursor for cursors in _latest.values() for cursor in cursors]


def now() -> int:
    """A time to compare with `Cursor.moved`."""
    return next(_clock)


class Fed(NamedTuple):
    """What a model has been given of a cursor's batches."""

    batch: int  # from 1
    rows: str  # "all", "the first" or "the last"


def find_batch(tensors: list[torch.Tensor], cursor: Cursor, earlier: Fed | None) -> Fed | None:
    """The newest of the cursor's recent batches that the tensors are, or are slices of."""
    for age, references in enumerate(cursor.recent):
        batch = [tensor for reference in references if (tensor := reference()) is not None]
        found = {_rows(part, whole) for part in tensors for whole in batch}
        if earlier and earlier.batch == cursor.given - age:
            found.add(earlier.rows)
        if rows := next((rows for rows in ("the last", "the first", "all") if rows in found), None):
            return Fed(cursor.given - age, rows)
    return None


def count_rows(tensors: list[torch.Tensor]) -> int:
    return next((len(tensor) for tensor in tensors if tensor.dim() and not tensor.is_nested), 0)


def _rows(part: torch.Tensor, whole: torch.Tensor) -> str | None:
    """Which rows of `whole` are in `part`, if that is `whole` or a view of it."""
    if part is whole:
        return "all"
    if whole.is_nested or part._base is None or part._base is not (whole if whole._base is None else whole._base):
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
