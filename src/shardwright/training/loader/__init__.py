"""The prepared loader: a copy of the user's that yields this rank's share, on its device, and knows its position."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, SequentialSampler

from shardwright.errors import ShardwrightError
from shardwright.nested import to_device
from shardwright.runtime import rng
from shardwright.runtime.peers import digest
from shardwright.runtime.world import World
from shardwright.step import cursors
from shardwright.training.loader.deal import Hand
from shardwright.training.loader.randomness import capture_own, restore_own, shufflers
from shardwright.training.loader.sources import Start, source_for
from shardwright.training.optimizer import prepared_class

_feeds: "weakref.WeakSet[Feed]" = weakref.WeakSet()


class Feed:
    """Each epoch's order is drawn from random streams of the loader's own, which start as rank 0's were.

    So ranks agree without an exchange, and the order depends neither on dropout nor on the rank count.
    """

    def __init__(self, loader: DataLoader[Any], here: World, shard: bool) -> None:
        self.loader, self.here, self.source = loader, here, source_for(loader, here, shard)
        random, own = rng.capture(), capture_own(loader)
        if self.source.shared:
            random, own = here.peers.broadcast((random, own))
            restore_own(loader, own)
        self.origin = digest(random["torch"].tolist())
        twins = sum(feed.origin == self.origin and not feed.sequential for feed in _feeds)
        self.sequential: bool = isinstance(loader.sampler, SequentialSampler) and loader.batch_size is not None
        self.streams = rng.Streams(digest((self.origin, twins, 0 if self.source.shared else here.rank)))
        if self.source.shared and not twins:  # two loaders must not shuffle alike
            self.streams.state = random
        _feeds.add(self)
        self.epoch = 0
        self.opened: dict[str, Any] | None = None  # the random state with which the unfinished epoch began
        self.position, self.snapshot = 0, None
        self.resuming = False
        self.peek: tuple[int, dict[str, Any]] | None = None
        self.hand: Hand | None = None
        self.told = self.sampler_epochs()

    def sampler_epochs(self) -> list[Any]:
        return [getattr(part, "epoch", None) for part in shufflers(self.loader) if hasattr(part, "set_epoch")]

    def begin(self) -> Start:
        if self.peek and self.peek[0] == 0:  # a look at one batch, with no step, is not an epoch
            self.load(self.peek[1])
        elif self.opened and not self.resuming:
            self.finish()
        before = self.state()
        if self.opened:
            self.streams.state = self.opened["random"]
            restore_own(self.loader, self.opened["own"])
        else:
            if self.sampler_epochs() == self.told:  # or the user has set it
                for part in shufflers(self.loader):
                    getattr(part, "set_epoch", lambda _: None)(self.epoch)
            self.opened = {"random": self.streams.state, "own": capture_own(self.loader)}
        self.told, self.resuming, self.peek = self.sampler_epochs(), False, (0, before)
        with self.streams.drawing():  # the draw that a DataLoader makes first
            seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.loader.generator)
        return Start(self.streams, self.position, self.snapshot, int(seed))

    def finish(self) -> None:
        self.epoch, self.opened, self.position, self.snapshot, self.peek = self.epoch + 1, None, 0, None, None

    def run(self, owner: Any) -> Iterator[Any]:
        cursor = cursors.Cursor(owner)
        try:
            for number, (batch, hand) in enumerate(self.source.batches(self.begin())):
                self.hand, self.position, self.snapshot = hand, hand.position, hand.snapshot
                self.peek = None if number else self.peek
                batch = to_device(batch, self.here.device)
                cursor.advance(batch, hand.last)
                yield batch
            self.finish()
        finally:
            cursor.close()

    def state(self) -> dict[str, Any]:
        random = self.opened or {"random": self.streams.state, "own": capture_own(self.loader)}
        return {
            **random,
            "seed": self.streams.value,
            "epoch": self.epoch,
            "begun": self.opened is not None,
            "position": self.position,
            "snapshot": self.snapshot,
            "layout": self.layout(),
        }

    def layout(self) -> dict[str, Any]:
        """What a position inside an epoch depends on."""
        loader, source = self.loader, self.source
        dataset: Any = loader.dataset
        layout = {"unit of position": source.unit, "dataset length": len(dataset) if _is_sized(dataset) else None}
        if not source.shared:
            layout["number of ranks that shard their own data"] = self.here.size
        streamed = isinstance(dataset, torch.utils.data.IterableDataset)
        if streamed:
            layout["num_workers"] = max(loader.num_workers, 1)
        if not source.shared or source.unit == "batches" or (streamed and loader.num_workers > 1):
            layout["batch_size"] = loader.batch_size
        return layout

    def check(self, state: dict[str, Any]) -> None:
        then, now = state["layout"], self.layout()
        for name in {**then, **now} if state["begun"] else ():
            if then.get(name) != now.get(name):
                raise ShardwrightError(
                    f"the loader's position cannot carry over: its {name} was {then.get(name)} and is {now.get(name)}.",
                    "Resume with the loader as it was, or leave it out of load() to start an epoch afresh.",
                )

    def load(self, state: dict[str, Any]) -> None:
        self.check(state)
        self.epoch, self.position, self.snapshot = state["epoch"], state["position"], state["snapshot"]
        self.streams.value, self.streams.state = state["seed"], state["random"]
        restore_own(self.loader, state["own"])
        self.opened = {"random": state["random"], "own": state["own"]} if state["begun"] else None
        self.resuming, self.peek, self.told = state["begun"], None, self.sampler_epochs()


def _is_sized(dataset: Any) -> bool:
    try:
        return len(dataset) >= 0
    except TypeError:
        return False


class PreparedLoader:
    _feed: Feed

    def __iter__(self) -> Iterator[Any]:
        return self._feed.run(self)

    def __len__(self) -> int:
        return self._feed.source.length()

    @property
    def epoch(self) -> int:
        """The number of the epoch that is running or comes next, from 0."""
        return self._feed.epoch

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.load(state)

    def _without_padding(self, rows: Any, path: str) -> Any:
        hand, by_sample = self._feed.hand, self._feed.source.unit == "samples"
        if hand is None:
            raise ShardwrightError("gather(loader=) was called before the loader gave a batch.", "Call it in the loop.")
        count = len(rows) if _is_sized(rows) else None
        if count is None or (by_sample and count != len(hand.items)):
            raise ShardwrightError(
                f"gather(loader=): {path} has {count or 'no'} rows, not one for each sample of the current batch.",
                "Gather per-sample values (reduction='none') batch by batch, or use sw.mean().",
            )
        return rows[: hand.real] if by_sample or not hand.real else rows


def prepare_loader(loader: DataLoader[Any], here: World, shard: bool) -> Any:
    if isinstance(loader, PreparedLoader):
        return loader
    prepared: Any = copy.copy(loader)
    kind: Any = type(loader)
    vars(prepared)["_feed"] = Feed(loader, here, shard)
    prepared.__class__ = prepared_class(PreparedLoader, kind)
    return prepared


def loader_facts(loader: DataLoader[Any], shard: bool) -> str:
    """What must be the same on all ranks."""
    if not shard or isinstance(loader.dataset, torch.utils.data.IterableDataset) or not _is_sized(loader.dataset):
        return "a loader"
    return f"a loader of {len(loader.dataset)} samples with batch_size={loader.batch_size}"  # type: ignore[arg-type]
