"""What optimizers know of prepared loaders: where each iteration is, and which models train on which loader.

An *iteration* is one `iter()` of a prepared loader. A model is *tied* to a loader if the two were prepared in one call,
or once the model has been seen to train on it. An optimizer is tied through the models whose parameters it holds.

The process-wide tables here only find records, and timestamps only put events in order. `TiedModels` decides whether
a step has anything to do with a loader.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from shardwright._compat.views import base_of
from shardwright.engines.base import Engine
from shardwright.nested import tensors_in

Rows = Literal["all", "the first", "the last"]

_RECENT = 8  # batches that can be recognized among a model's inputs
timestamp = itertools.count(1).__next__
_records: "weakref.WeakKeyDictionary[object, list[IterationRecord]]" = weakref.WeakKeyDictionary()  # by loader
_lock = threading.Lock()  # a prefetching thread may be the one that iterates
_prepared_at: "weakref.WeakKeyDictionary[Engine, int]" = weakref.WeakKeyDictionary()
_have_a_loader: "weakref.WeakSet[Engine]" = weakref.WeakSet()
resumed_records: list["IterationRecord"] = []  # the open ones that began in mid-epoch; they hear of forward passes


def note_prepared(models: Collection[Engine]) -> None:
    for model in models:
        _prepared_at.setdefault(model, timestamp())


def has_loader(models: Collection[Engine]) -> bool:
    """Whether one of the models has ever been tied to a loader, which may be gone by now."""
    return any(model in _have_a_loader for model in models)


@dataclass(frozen=True, kw_only=True)
class Step:
    """One call of an optimizer's `step`, as loaders see it."""

    models: Collection[Engine]
    has_loader: bool
    prepared_at: int  # the timestamp of its first model
    own_batches: int  # how far a tied loader's iteration is, if one has yielded since the last call; otherwise 0


def describe_step(models: Collection[Engine], since: int) -> Step:
    """`since` is the timestamp of the optimizer's previous step."""
    own = [each for each in all_records() if each.may_train and each.yielded_at > since and each.tied.includes(models)]
    return Step(
        models=models,
        has_loader=has_loader(models),
        prepared_at=min((_prepared_at.get(model, 0) for model in models), default=0),
        own_batches=max((each.yielded for each in own), default=0),
    )


class TiedModels:
    """The models that are tied to one loader."""

    def __init__(self) -> None:
        self.models: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.ever_tied = False  # unlike `models`, it does not change when garbage is collected
        # Other models that have stepped since the last tied one did, with the timestamp of the batch that was out.
        self.candidates: weakref.WeakKeyDictionary[Engine, int] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> "TiedModels":
        return self  # a copy of the loader serves the same models

    def includes(self, models: Collection[Engine]) -> bool:
        return any(model in self.models for model in models)

    def add(self, models: Collection[Engine]) -> None:
        self.models.update(models)
        _have_a_loader.update(models)
        self.ever_tied = self.ever_tied or bool(models)

    def accepts(self, step: Step, record: "IterationRecord") -> bool:
        """Whether a step that follows the iteration's newest batch is training on it. It may tie the step's models."""
        if self.includes(step.models) or self.shows_use(step, record):
            self.add(step.models)
            self.candidates.clear()
            record.has_tied_step = True
            return True
        if record.has_tied_step or not record.may_train:
            return False
        self.candidates.update(dict.fromkeys(step.models, record.yielded_at))
        return record.open and record.in_for_loop and not step.own_batches

    def shows_use(self, step: Step, record: "IterationRecord") -> bool:
        """Whether the step shows that its models, which are not tied, train on the loader."""
        if not self.ever_tied and not step.has_loader and step.prepared_at < record.yielded_at:
            return True  # neither has another partner
        if record.has_tied_step or not record.may_train:
            return False
        if not self.ever_tied and record.open and (record.in_for_loop or record.trained_before):
            return True
        # Otherwise it takes steps after two different batches, with no tied model's step between them.
        if self.ever_tied and step.own_batches and min(step.own_batches, record.yielded) == 1:
            return False  # a run on its own loader that is nested in this one's loop, or has peeks at this one
        return any(0 < self.candidates.get(model, 0) < record.yielded_at for model in step.models)


class IterationRecord:
    """One iteration of a prepared loader, as optimizers see it."""

    def __init__(
        self, loader: object, tied: TiedModels, *, in_for_loop: bool, may_train: bool, trained_before: bool
    ) -> None:
        self.loader, self.tied = weakref.ref(loader), tied
        self.in_for_loop = in_for_loop
        self.may_train = may_train  # it began with gradients enabled, and not as an evaluation
        self.trained_before = trained_before  # the loader was, perhaps in the run that saved its checkpoint
        self.thread = threading.get_ident()
        self.open = True
        self.yielded = 0  # batches so far
        self.yielded_at = 0  # the timestamp of the newest
        self.rows = 0  # of the newest
        self.last = False  # the newest is the epoch's last
        self.recent: deque[list[weakref.ref[torch.Tensor]]] = deque(maxlen=_RECENT)  # batches, the newest first
        self.has_tied_step = False
        self.has_micro_step = False  # of an optimizer that may defer or skip its steps
        self.splits = 1  # the most micro-steps that a tied optimizer has taken on one batch
        self.forwards: set[tuple[Engine, bool]] = set()  # the models that were called, and whether to train
        with _lock:
            _records[loader] = [*(record for record in _records.get(loader, ()) if record.open), self]

    def advance(self, batch: object, last: bool, yielded_at: int) -> None:
        tensors = tensors_in(batch)
        self.recent.appendleft([weakref.ref(tensor) for tensor in tensors])
        self.rows = count_rows(tensors)
        self.thread, self.yielded_at = threading.get_ident(), yielded_at
        self.yielded += 1
        self.last = last

    def close(self) -> None:
        self.open = False
        self.forwards.clear()
        if self in resumed_records:
            resumed_records.remove(self)

    def note_forward(self, model: Engine, training: bool) -> None:
        self.forwards.add((model, training))

    def was_evaluation(self) -> bool:
        """Whether the loader's models have been evaluated during the iteration, and none has been called to train."""
        if self.tied.ever_tied:
            modes = {training for model, training in self.forwards if self.tied.includes([model])}
        else:
            modes = {training for model, training in self.forwards if not has_loader([model])}
        return modes == {False}


def all_records() -> list[IterationRecord]:
    """Returns the open records, and each loader's latest."""
    with _lock:
        return [record for records in _records.values() for record in records]


class InputMatch(NamedTuple):
    """The rows of an iteration's batch that were found among a model's inputs."""

    batch: int  # from 1
    rows: Rows


def find_batch(tensors: list[torch.Tensor], record: IterationRecord, earlier: InputMatch | None) -> InputMatch | None:
    """Returns the newest of the record's recent batches that the tensors are, or are slices of."""
    for age, references in enumerate(record.recent):
        batch = [tensor for reference in references if (tensor := reference()) is not None]
        found = {_rows_in(tensor, field) for tensor in tensors for field in batch}
        if earlier and earlier.batch == record.yielded - age:
            found.add(earlier.rows)
        for rows in ("the last", "the first", "all"):
            if rows in found:
                return InputMatch(batch=record.yielded - age, rows=rows)
    return None


def count_rows(tensors: list[torch.Tensor]) -> int:
    return next((len(tensor) for tensor in tensors if tensor.dim() and not tensor.is_nested), 0)


def _rows_in(view: torch.Tensor, field: torch.Tensor) -> Rows | None:
    """Returns which rows of a batch's field are in `view`, if that is the field or a view of it."""
    if view is field:
        return "all"
    base = base_of(view)
    if base is None or field.is_nested or not (base is field or base is base_of(field)):
        return None
    if not (view.numel() and field.dim() and field.stride(0)):
        return None
    span = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    offset = view.storage_offset() - field.storage_offset()
    first, last = offset // field.stride(0), (offset + span) // field.stride(0)
    if first < 0 or last >= len(field):
        return None
    if last < len(field) - 1:
        return "the first"
    return "the last" if first else "all"
