"""Finds the last micro-step of the training loader's epoch, on which a short accumulation window closes.

A script may split each batch into several micro-batches, or fetch batches ahead of the one that it trains on. So the
loader's last batch being out is not enough. That batch is looked for among the model's inputs. Where the script has
made other tensors of it, the pace that steps and batches have kept so far decides.

A loader that the optimizer is not tied to (see `iterations`) is *foreign* if it is in another optimizer's use, or if
this one has a loader of its own and does not step in a `for` loop over it. A foreign loader ends a window only if the
optimizer keeps its pace, as a GAN's generator does, which is never given a batch.
"""

import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from shardwright.engines.base import Engine
from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in
from shardwright.step.iterations import (
    InputMatch,
    IterationRecord,
    all_records,
    count_rows,
    describe_step,
    find_batch,
    has_loader,
    timestamp,
)


@dataclass(kw_only=True)
class _BatchSteps:
    """Consecutive micro-steps on one batch, or if that is not known, with no new batch between them."""

    batch: int  # the batch's number, or the count of those that were out
    jump: int  # how far that is beyond the batch before
    batch_rows: int
    calls: int = 0
    rows: int = 0  # of the model's inputs


@dataclass(kw_only=True)
class _Pace:
    """How the script has used its batches so far."""

    splits: int = 0  # the most micro-steps that a batch has taken; 0 until one is over
    slices: bool = False  # the model has been given the last rows of a batch by themselves
    rows_add_up: bool = False  # a batch's micro-batches have had its rows between them
    bursts: bool = False  # it fetches several batches, and then takes a micro-step for each

    def after(self, steps: _BatchSteps, recognized: bool) -> "_Pace":
        if not recognized and steps.calls == steps.jump > 1:
            return _Pace(splits=self.splits, slices=self.slices, bursts=True)
        return _Pace(
            splits=max(self.splits, steps.calls),
            slices=self.slices,
            rows_add_up=self.rows_add_up or (steps.calls > 1 and steps.rows == steps.batch_rows),
            bursts=self.bursts and steps.jump > 1,
        )


class EpochEnd:
    """Follows the training loader for one optimizer."""

    def __init__(self, loaders: Sequence[object]) -> None:
        self.loaders = [weakref.ref(loader) for loader in loaders]  # those that were prepared with the optimizer
        self.models: Collection[Engine] = ()  # whose parameters it holds
        self.created_at = timestamp()
        self.thread = threading.get_ident()
        self.pace = _Pace()

        # Since the last micro-step.
        self.since = 0
        self.matches: dict[IterationRecord, InputMatch] = {}
        self.input_rows = 0

        # At the last micro-step.
        self.record: IterationRecord | None = None
        self.batch_steps = _BatchSteps(batch=0, jump=0, batch_rows=0)
        self.tied = False  # the optimizer is tied to the record's loader
        self.unrelated = False  # that loader is foreign, and the optimizer does not keep its pace
        self.recognized = False  # the model's inputs showed which batch it was on
        self.calls = 0  # micro-steps in the record's iteration
        self.ahead = 0  # batches that the script fetches ahead
        self.was_open = False
        self.closed_short = False

    def training_record(self) -> IterationRecord | None:
        """Returns the iteration that the next micro-step is on.

        Of those that have yielded since the last micro-step, it prefers a tied one, then the known one, then one that
        was prepared with the optimizer, then the latest. An evaluation loop has ended by the time of a step, so it is
        never among them.
        """
        known = self.record
        if known is not None and self.tied and known.open and known.yielded_at > self.since:
            return known
        if known is not None and self.has_fetched_the_rest(known):
            return known
        moved = [each for each in all_records() if each.yielded_at > self.since and self.may_be_in_use(each)]
        if known is None or not known.open:
            return min(moved, key=self.preference, default=None)
        if self.tied and self.is_splitting(known):
            moved = [each for each in moved if each in self.matches or each.loader in self.loaders]
        elif self.tied:
            moved = [each for each in moved if not self.is_foreign(each)]
        return min(moved, key=self.preference, default=known)

    def preference(self, record: IterationRecord) -> tuple[bool, bool, bool, int, int]:
        order = self.loaders.index(record.loader) if record.loader in self.loaders else len(self.loaders)
        return not self.is_tied(record), self.is_foreign(record), record is not self.record, order, -record.yielded_at

    def may_be_in_use(self, record: IterationRecord) -> bool:
        """Rules out what is left of an earlier run. A closed iteration's batches may still wait in a thread's queue."""
        if not (record.open or self.is_threaded(record)):
            return False
        return record.yielded_at > self.created_at or (record.open and (record.in_for_loop or self.is_tied(record)))

    def is_tied(self, record: IterationRecord) -> bool:
        return (self.tied and record is self.record) or record in self.matches or record.tied.includes(self.models)

    def is_foreign(self, record: IterationRecord) -> bool:
        if self.is_tied(record):
            return False
        return record.has_tied_step or (not record.in_for_loop and has_loader(self.models))

    def is_unrelated(self, record: IterationRecord, pace: _Pace) -> bool:
        """Whether the loader is foreign, and the optimizer has not gone through its batches as its tied ones have."""
        if not self.is_foreign(record):
            return False
        if record is not self.record:
            return True
        return not (self.is_threaded(record) or pace.bursts or 0 < pace.splits <= record.splits)

    def is_splitting(self, known: IterationRecord) -> bool:
        """Whether the script is still taking micro-batches from the known iteration's newest batch."""
        if known in self.matches:
            return True
        return self.batch_steps.calls < self.pace.splits if self.pace.splits else known.in_for_loop

    def has_fetched_the_rest(self, known: IterationRecord) -> bool:
        """Whether the iteration has yielded all its batches, and the script is still working them off."""
        if not (known.last and (self.ahead or self.is_threaded(known))):
            return False
        if known not in self.matches and self.remaining(known) <= 0:
            return False
        return not any(other.open and other is not known and other.loader == known.loader for other in all_records())

    def is_threaded(self, record: IterationRecord) -> bool:
        return record.thread != self.thread

    def is_inside_epoch(self) -> bool:
        return self.record is not None and self.record.open and not (self.record.last or self.unrelated)

    def has_ended_since_step(self) -> bool:
        return self.record is not None and self.was_open and not self.record.open

    def next_batch_steps(self, record: IterationRecord) -> tuple[_BatchSteps, _Pace]:
        """Returns the group that the next micro-step belongs to, and the pace before that group."""
        batch = self.matches[record].batch if record in self.matches else record.yielded
        if record is not self.record:
            return _BatchSteps(batch=batch, jump=batch, batch_rows=record.rows), self.pace
        if batch == self.batch_steps.batch:
            return self.batch_steps, self.pace
        pace = self.pace if self.is_threaded(record) else self.pace.after(self.batch_steps, self.recognized)
        return _BatchSteps(batch=batch, jump=batch - self.batch_steps.batch, batch_rows=record.rows), pace

    def ahead_of(self, record: IterationRecord) -> int:
        """Returns how many batches the script fetches ahead, which shows at the iteration's first micro-step.

        Batches before the one that the model got then were skipped.
        """
        if record is self.record:
            return self.ahead
        return record.yielded - (self.matches[record].batch if record in self.matches else 1)

    def remaining(self, record: IterationRecord) -> int:
        """Returns by the pace alone the micro-steps that are left once the last batch is out, the next included."""
        batch_steps, pace = self.next_batch_steps(record)
        by_count = self.is_threaded(record) or pace.bursts  # how far a thread is ahead differs from rank to rank
        if by_count or (self.recognized and record not in self.matches and pace.splits <= 1 and self.ahead):
            return record.yielded - (self.calls if record is self.record else 0)
        return max(pace.splits, 1) * (self.ahead_of(record) + 1) - batch_steps.calls

    def is_here(self) -> bool:
        """Whether the next micro-step is the epoch's last."""
        record = self.training_record()
        if record is None or not record.last:
            return False
        batch_steps, pace = self.next_batch_steps(record)
        if self.is_unrelated(record, pace):
            return False
        if match := self.matches.get(record):
            if match.batch < record.yielded:
                return False
            if pace.slices or (match.rows != "all" and pace.splits != 1):
                return match.rows != "the first"
            return batch_steps.calls + 1 >= pace.splits
        if pace.rows_add_up and self.input_rows and not (self.ahead_of(record) or self.is_threaded(record)):
            return batch_steps.rows + self.input_rows >= batch_steps.batch_rows
        return self.remaining(record) == 1

    def note_inputs(self, inputs: object) -> None:
        """Looks for a recent batch, or a slice of one, among the inputs of a forward pass."""
        self.thread = threading.get_ident()
        tensors = [tensor for tensor in tensors_in(inputs) if tensor.layout == torch.strided and not tensor.is_nested]
        self.input_rows = count_rows(tensors)
        for record in all_records():
            if not self.is_threaded(record) and (match := find_batch(tensors, record, self.matches.get(record))):
                self.matches[record] = match

    def note_step(self, ends_short_window: bool) -> None:
        record = self.training_record()
        if self.closed_short and (record is self.record or (record is None and self.ahead)):
            raise ShardwrightError(
                "an accumulation window was closed on the loader's last batch, and that batch then took more "
                "micro-steps than any before it, so the window was closed too early.",
                "Split every batch into the same number of micro-batches, or let the loader give micro-batches.",
            )
        if record is not None:
            self.batch_steps, self.pace = self.next_batch_steps(record)
            self.batch_steps.calls += 1
            self.batch_steps.rows += self.input_rows
            self.recognized = record in self.matches
            if self.recognized and self.matches[record].rows == "the last" and self.batch_steps.calls > 1:
                self.pace.slices = True
            self.ahead = self.ahead_of(record)
            self.calls = self.calls + 1 if record is self.record else 1
            self.tell_loader(record)
        self.record, self.closed_short = record, ends_short_window
        self.was_open = record is not None and record.open and not (self.unrelated or self.is_threaded(record))
        self.since, self.matches, self.input_rows = timestamp(), {}, 0

    def tell_loader(self, record: IterationRecord) -> None:
        """Reports a micro-step to the loader, and learns from it whether the two are tied."""
        if record is not self.record or not self.tied:
            if self.recognized:
                record.tied.add(self.models)
            if record.tied.accepts(describe_step(self.models, self.since), record):
                record.has_micro_step = True
            self.tied = record.tied.includes(self.models)
            self.unrelated = not self.tied and self.is_unrelated(record, self.pace)
        if self.tied and self.batch_steps.calls > record.splits:
            record.splits = self.batch_steps.calls
