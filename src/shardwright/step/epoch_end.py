"""Finds the last micro-step of the training loader's epoch, on which a short accumulation window closes.

A script may split each batch into several micro-batches, or fetch batches ahead of the one that it trains on. So the
loader's last batch being out is not enough. That batch is looked for among the model's inputs. Where the script has
made other tensors of it, the pace that steps and batches have kept so far decides.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in
from shardwright.step.cursors import Cursor, Fed, all_cursors, count_rows, find_batch, now


@dataclass
class _Run:
    """Consecutive micro-steps on one batch, or if that is not known, with no new batch between them."""

    batch: int  # the batch's number, or the count of those that were out
    jump: int  # how far that is beyond the run before
    batch_rows: int
    calls: int = 0
    rows: int = 0  # of the model's inputs


@dataclass
class _Pace:
    """How the script has used its batches so far."""

    splits: int = 0  # the most micro-steps that a batch has taken; 0 until one is over
    slices: bool = False  # the model has been given the last rows of a batch by themselves
    rows_add_up: bool = False  # a batch's micro-batches have had its rows between them
    bursts: bool = False  # it fetches several batches, and then takes a micro-step for each

    def after(self, run: _Run, recognized: bool) -> "_Pace":
        if not recognized and run.calls == run.jump > 1:
            return _Pace(self.splits, self.slices, bursts=True)
        adds_up = run.calls > 1 and run.rows == run.batch_rows
        return _Pace(
            max(self.splits, run.calls), self.slices, self.rows_add_up or adds_up, self.bursts and run.jump > 1
        )


class EpochEnd:
    """Follows the training loader for one optimizer."""

    def __init__(self, loaders: Sequence[object]) -> None:
        self.loaders = [weakref.ref(loader) for loader in loaders]  # those that were prepared with the optimizer
        self.thread = threading.get_ident()
        self.pace = _Pace()

        # Since the last micro-step.
        self.since = 0
        self.fed: dict[Cursor, Fed] = {}
        self.input_rows = 0

        # At the last micro-step.
        self.cursor: Cursor | None = None
        self.run = _Run(batch=0, jump=0, batch_rows=0)
        self.recognized = False  # the model's inputs showed which batch it was on
        self.calls = 0  # micro-steps in the cursor's pass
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
        moved = [each for each in all_cursors() if each.moved > self.since and (each.open or self.is_threaded(each))]
        return min(moved, key=preference, default=known if known is not None and known.open else None)

    def has_fetched_the_rest(self, known: Cursor) -> bool:
        """Whether the pass has given all its batches, and the script is still working them off."""
        if not (known.last and (self.ahead or self.is_threaded(known))):
            return False
        if known not in self.fed and self.remaining(known) <= 0:
            return False
        return not any(other.open and other is not known and other.loader == known.loader for other in all_cursors())

    def is_threaded(self, cursor: Cursor) -> bool:
        return cursor.thread != self.thread

    def is_inside_epoch(self) -> bool:
        return self.cursor is not None and self.cursor.open and not self.cursor.last

    def has_ended_since_step(self) -> bool:
        return self.cursor is not None and self.was_open and not self.cursor.open

    def next_run(self, cursor: Cursor) -> tuple[_Run, _Pace]:
        """The run that the next micro-step belongs to, and the pace before that run."""
        batch = self.fed[cursor].batch if cursor in self.fed else cursor.given
        if cursor is not self.cursor:
            return _Run(batch, batch, cursor.rows), self.pace
        if batch == self.run.batch:
            return self.run, self.pace
        pace = self.pace if self.is_threaded(cursor) else self.pace.after(self.run, self.recognized)
        return _Run(batch, batch - self.run.batch, cursor.rows), pace

    def ahead_of(self, cursor: Cursor) -> int:
        """It is seen at the first micro-step. Batches before the one that the model got then were skipped."""
        if cursor is self.cursor:
            return self.ahead
        return cursor.given - (self.fed[cursor].batch if cursor in self.fed else 1)

    def remaining(self, cursor: Cursor) -> int:
        """By the pace alone, the micro-steps that are left once the last batch is out, with the next."""
        run, pace = self.next_run(cursor)
        by_count = self.is_threaded(cursor) or pace.bursts  # how far a thread is ahead differs from rank to rank
        if by_count or (self.recognized and cursor not in self.fed and pace.splits <= 1 and self.ahead):
            return cursor.given - (self.calls if cursor is self.cursor else 0)
        return max(pace.splits, 1) * (self.ahead_of(cursor) + 1) - run.calls

    def is_here(self) -> bool:
        cursor = self.training_cursor()
        if cursor is None or not cursor.last:
            return False
        run, pace = self.next_run(cursor)
        if fed := self.fed.get(cursor):
            if fed.batch < cursor.given:
                return False
            if pace.slices or (fed.rows != "all" and pace.splits != 1):
                return fed.rows != "the first"
            return run.calls + 1 >= pace.splits
        if pace.rows_add_up and self.input_rows and not (self.ahead_of(cursor) or self.is_threaded(cursor)):
            return run.rows + self.input_rows >= run.batch_rows
        return self.remaining(cursor) == 1

    def note_inputs(self, inputs: object) -> None:
        """Looks for a recent batch, or a slice of one, among the inputs of a forward pass."""
        self.thread = threading.get_ident()
        tensors = [tensor for tensor in tensors_in(inputs) if tensor.layout == torch.strided and not tensor.is_nested]
        self.input_rows = count_rows(tensors)
        for cursor in all_cursors():
            if not self.is_threaded(cursor) and (fed := find_batch(tensors, cursor, self.fed.get(cursor))):
                self.fed[cursor] = fed

    def note_step(self, ends_short_window: bool) -> None:
        cursor = self.training_cursor()
        if self.closed_short and (cursor is self.cursor or (cursor is None and self.ahead)):
            raise ShardwrightError(
                "an accumulation window was closed on the loader's last batch, and that batch then took more "
                "micro-steps than any before it, so the window was closed too early.",
                "Split every batch into the same number of micro-batches, or let the loader give micro-batches.",
            )
        if cursor is not None:
            self.run, self.pace = self.next_run(cursor)
            self.run.calls += 1
            self.run.rows += self.input_rows
            self.recognized = cursor in self.fed
            if self.recognized and self.fed[cursor].rows == "the last" and self.run.calls > 1:
                self.pace.slices = True
            self.ahead = self.ahead_of(cursor)
            self.calls = self.calls + 1 if cursor is self.cursor else 1
            cursor.step_calls += 1
        self.cursor, self.closed_short = cursor, ends_short_window
        self.was_open = cursor is not None and cursor.open and not self.is_threaded(cursor)
        self.since, self.fed, self.input_rows = now(), {}, 0
