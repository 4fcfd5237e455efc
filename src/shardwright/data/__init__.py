"""The prepared loader: a copy of the user's that yields this rank's share, on its device, and knows its position."""

import copy
import sys
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, SequentialSampler

from shardwright.data import hf_streams
from shardwright.data.loops import is_for_loop
from shardwright.data.padding import is_sized, without_padding
from shardwright.data.passes import Pass
from shardwright.data.progress import Progress
from shardwright.data.randomness import capture_own, restore_own
from shardwright.data.sources import source_for
from shardwright.distributed import rng
from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError
from shardwright.nested import to_device
from shardwright.step import cursors
from shardwright.subclassing import prepared_class

_feeds: "weakref.WeakSet[Feed]" = weakref.WeakSet()
_SHUFFLE = "stream's seed (as a digest)"


class Feed:
    """Each epoch's order is drawn from random streams of the loader's own, which start as rank 0's were.

    So ranks agree without an exchange, and the order depends neither on dropout nor on the rank count.
    """

    def __init__(self, loader: DataLoader[Any], mesh: Mesh, shard: bool, trains: bool) -> None:
        self.loader, self.mesh, self.source = loader, mesh, source_for(loader, mesh, shard)
        random, own = rng.capture(), capture_own(loader)
        if self.source.shared:
            random, own = mesh.control.broadcast((random, own))
            restore_own(loader, own)
        self.origin = digest(random["torch"].tolist())
        twins = sum(feed.origin == self.origin and not feed.sequential for feed in _feeds)
        self.sequential: bool = isinstance(loader.sampler, SequentialSampler) and loader.batch_size is not None
        streams = rng.Streams(digest((self.origin, twins, 0 if self.source.shared else mesh.data.rank)))
        if self.source.shared and not twins:  # two loaders must not shuffle alike
            streams.state = random
        _feeds.add(self)
        self.progress = Progress(loader, streams, trains)
        self.shown: Pass | None = None  # the pass that gave the latest batch
        self.cursors: dict[Pass, cursors.Cursor] = {}

    def run(self, owner: Any, current: Pass) -> Generator[Any, None, None]:
        cursor = self.cursors[current] = cursors.Cursor(owner, observe=current.resumed)
        batches = self.source.batches(current)
        private = owner.pin_memory and self.source.collates_in_workers()  # such a batch is pinned into new memory
        try:
            for batch, hand in batches:
                self.progress.advance(current, hand)
                self.shown, current.batch = current, batch
                on_device = to_device(batch, self.mesh.device, private)
                cursor.advance(on_device, hand.last)
                yield on_device
            current.ended = current.exhausted = True
            # The rest of a resumed epoch is used up also if the script skipped every batch of it.
            current.spent = not current.given or (current.grad and not cursor.was_evaluation())
        finally:
            batches.close()
            self.note_step_calls()
            del self.cursors[current]
            cursor.close()
            self.progress.close(current)

    def note_step_calls(self) -> None:
        """A step that is deferred, or skipped for an overflow, reaches no optimizer hook, but is training too."""
        for current, cursor in self.cursors.items():
            if cursor.step_calls and not current.trained and not current.aside:
                self.progress.train(current)

    def current_passes(self) -> list[Pass]:
        """The passes whose batch the script may be working on. After an inner pass, that is the outer one's."""
        shown = self.shown
        if shown is None:
            raise ShardwrightError("gather(loader=) was called before the loader gave a batch.", "Call it in the loop.")
        outer = [other for other in self.progress.open if other.given and (other.looped or other.trained)]
        if not shown.closed or not shown.aside or not outer:
            return [shown]
        return [outer[-1]] if shown.exhausted or shown.looped else [shown, outer[-1]]

    def state(self) -> dict[str, Any]:
        self.note_step_calls()
        return {**self.progress.state(), "layout": self.layout()}

    def layout(self) -> dict[str, Any]:
        """What a position inside an epoch depends on."""
        loader, source = self.loader, self.source
        dataset: Any = loader.dataset
        layout = {"unit of position": source.unit, "dataset length": len(dataset) if is_sized(dataset) else None}
        if not source.shared:
            layout["number of ranks that shard their own data"] = self.mesh.data.size
        streamed = isinstance(dataset, torch.utils.data.IterableDataset)
        if streamed:
            layout["num_workers"] = max(loader.num_workers, 1)
        if not source.shared or source.unit == "batches" or (streamed and loader.num_workers > 1):
            layout["batch_size"] = loader.batch_size
        if (shuffle := hf_streams.shuffle_digest(dataset)) is not None:
            layout[_SHUFFLE] = shuffle
        return layout

    def check(self, state: dict[str, Any]) -> None:
        then, now = state["layout"], self.layout()
        if "trained" not in state:  # an older checkpoint, which does not record it
            now.pop(_SHUFFLE, None)
        if not state["begun"]:
            return
        for name in {**then, **now}:
            if then.get(name) != now.get(name):
                raise ShardwrightError(
                    f"the loader's position cannot carry over: its {name} was {then.get(name)} and is {now.get(name)}.",
                    "Resume with the loader as it was, or leave it out of load() to start an epoch afresh.",
                )

    def load(self, state: dict[str, Any]) -> None:
        self.check(state)
        self.progress.load(state)


class Batches:
    """The iterator of a prepared loader. Its pass begins at the first `next`.

    Iterators that are made with no batch between them, as `zip` makes them, are a group. When one runs out and the
    others are dropped, the epoch is over for all, however long their loaders are.
    """

    forming: "weakref.WeakSet[Batches] | None" = None

    def __init__(self, feed: Feed, owner: Any) -> None:
        self.feed, self.owner = feed, owner
        self.current: Pass | None = None
        self.batches: Generator[Any, None, None] | None = None
        self.done = self.outlasted = False
        if Batches.forming is None:
            Batches.forming = weakref.WeakSet()
        self.group = Batches.forming
        self.group.add(self)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self.done:
            raise StopIteration
        Batches.forming, self.outlasted = None, False
        try:
            if self.batches is None:
                looped = is_for_loop(sys._getframe().f_back)
                if looped and self.feed.progress.leave_loop():
                    raise StopIteration
                self.begin(looped)
            assert self.batches is not None and self.current is not None
            batch = next(self.batches)
        except StopIteration:
            self.run_out()
            raise
        if self.current.ended:
            self.current.looped = is_for_loop(sys._getframe().f_back)
        return batch

    @property
    def given(self) -> int:
        return self.current.given if self.current else 0

    def begin(self, looped: bool) -> None:
        self.feed.note_step_calls()
        self.current = self.feed.progress.begin(looped)
        self.batches = self.feed.run(self.owner, self.current)

    def run_out(self) -> None:
        self.done = True
        if self.current is not None and not self.current.exhausted:  # it has raised
            return
        for other in self.group:
            kept_pace = self.given <= other.given <= self.given + 1
            if other.done or not kept_pace:
                continue
            other.outlasted = True
            if other.current is not None:
                other.current.spent = not self.given
                if other.current.ended:
                    other.close()

    def close(self) -> None:
        """Ends the pass, as dropping the iterator does."""
        if self.done:
            return
        self.done = True
        if self.outlasted and self.current is None:
            self.feed.progress.skip_rest_of_epoch(self.feed.source.fast_forward)
        elif self.outlasted and self.current is not None:
            self.current.ended = self.current.exhausted = True
        if self.batches is not None:
            self.batches.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()


class PreparedLoader:
    _feed: Feed

    def __iter__(self) -> Iterator[Any]:
        self._feed.source.follow_edits(self)
        return Batches(self._feed, self)

    def __len__(self) -> int:
        self._feed.source.follow_edits(self)
        return self._feed.source.length()

    @property
    def epoch(self) -> int:
        """The number of the epoch that is running or comes next, from 0."""
        self._feed.note_step_calls()
        return self._feed.progress.epoch

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.load(state)

    def _batch_number(self) -> int:
        return self._feed.current_passes()[0].given

    def _without_padding(self, leaves: dict[str, Any]) -> dict[str, Any]:
        return without_padding(leaves, self._feed.current_passes(), self._feed.source)


def prepare_loader(loader: DataLoader[Any], mesh: Mesh, shard: bool, trains: bool = False) -> Any:
    """`trains` says that an optimizer comes with the loader, so that an evaluation before any step is no epoch."""
    if isinstance(loader, PreparedLoader):
        return loader
    prepared: Any = copy.copy(loader)
    kind: Any = type(loader)
    vars(prepared)["_feed"] = Feed(loader, mesh, shard, trains)
    prepared.__class__ = prepared_class(PreparedLoader, kind)
    return prepared


def loader_facts(loader: DataLoader[Any], shard: bool) -> str:
    """What must be the same on all ranks."""
    if shard and (shuffle := hf_streams.shuffle_digest(loader.dataset)) is not None:
        return f"a loader of a stream in order {shuffle} (shuffle or interleave it with the same seed= on every rank)"
    if not shard or isinstance(loader.dataset, torch.utils.data.IterableDataset) or not is_sized(loader.dataset):
        return "a loader"
    return f"a loader of {len(loader.dataset)} samples with batch_size={loader.batch_size}"  # type: ignore[arg-type]
