"""One epoch's batches for this rank, from a map-style dataset or from a stream.

Loading itself is left to a copy of the user's loader, with its class, collator and workers. The private
attributes of `DataLoader` that we use are here.
"""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from shardwright.errors import ShardwrightError
from shardwright.runtime.peers import digest
from shardwright.runtime.rng import Streams
from shardwright.runtime.world import World
from shardwright.training.loader.deal import Dealer, Hand, marking_last
from shardwright.training.loader.randomness import Reseeding, Ticket, shufflers


@dataclass
class Start:
    """Where an epoch begins or resumes."""

    streams: Streams
    position: int = 0
    snapshot: Any = None
    seed: int = 0
    opening: list[Any] = field(default_factory=list)


def _is_stateful(loader: Any) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__)


def _copy(loader: DataLoader[Any], **changes: Any) -> Any:
    twin = copy.copy(loader)
    vars(twin).update(changes, _iterator=None, generator=torch.Generator("cpu"))
    return twin


def _drawing(streams: Streams, items: Iterator[Any], chunk: int) -> Iterator[Any]:
    """Pulls the items under the shared random streams, several at a time, since swapping streams is slow."""
    while True:
        with streams.drawing():
            pulled = list(islice(items, chunk))
        yield from pulled
        if len(pulled) < chunk:
            return


def _lazily(iterable: Any) -> Iterator[Any]:
    yield from iterable


def _one_is_empty() -> ShardwrightError:
    return ShardwrightError(
        "each rank has data of its own, and one rank's is empty while another's is not.",
        "Give every rank at least one batch, or let prepare() shard the data.",
    )


class Source:
    unit = "samples"  # what a position counts
    dealer: Dealer

    def __init__(self, loader: DataLoader[Any], here: World, shard: bool) -> None:
        self.loader, self.here = loader, here
        parts = shufflers(loader)
        self.shared = shard and not any(vars(part).get("num_replicas", 1) > 1 for part in parts)

    def batches(self, start: Start) -> Iterator[tuple[Any, Hand]]:
        raise NotImplementedError

    def length(self) -> int:
        raise NotImplementedError

    def deal_to(self, size: int, drop_last: bool, interleave: bool = False) -> None:
        rank, ranks = (self.here.rank, self.here.size) if self.shared else (0, 1)
        self.dealer = Dealer(rank, ranks, size, drop_last, interleave)

    def hands(self, hands: Iterator[Hand]) -> Iterator[Hand]:
        return marking_last(hands if self.shared or self.here.size == 1 else self.until_all_end(hands))

    def until_all_end(self, hands: Iterator[Hand]) -> Iterator[Hand]:
        """Each rank has data of its own. One that runs out repeats its first batch until the others do too."""
        first, position = None, 0
        for step in count():
            hand = next(hands, None)
            first, position = first or hand, hand.position if hand else position
            if not self.goes_on(step, hand is not None, first is not None):
                return
            assert first is not None
            yield hand or Hand(first.items, 0, position)

    def goes_on(self, step: int, has_batch: bool, had_batch: bool) -> bool:
        low, high = self.here.peers.meet("the next batch of a loader", has_batch + had_batch)
        if high == 2 and low == 0:
            raise _one_is_empty()
        return high == 2


class MapSource(Source):
    def __init__(self, loader: DataLoader[Any], here: World, shard: bool) -> None:
        super().__init__(loader, here, shard)
        batcher: Any = loader.batch_sampler
        regular = loader.batch_size is not None or type(batcher) is BatchSampler
        self.order: Any = batcher.sampler if regular else loader.sampler if batcher is None else batcher
        self.standard = regular and type(self.order) is DistributedSampler and self.order.num_replicas == here.size
        self.shared |= self.standard
        self.unit = "samples" if regular else "batches"
        self.deal_to(batcher.batch_size if regular else 1, bool(getattr(batcher, "drop_last", False)), self.standard)
        self.tickets = _Tickets()
        slot = "sampler" if batcher is None else "batch_sampler"
        dataset = Reseeding(loader.dataset) if loader.num_workers else loader.dataset
        self.inner = _copy(loader, dataset=dataset, **{slot: self.tickets}, in_order=True)
        if _is_stateful(loader) and type(loader).__iter__.__qualname__.startswith("StatefulDataLoader"):
            self.inner.__class__ = DataLoader  # the position is ours to keep
        self.longest: int | None = None
        if not self.shared and hasattr(self.order, "__len__"):
            shortest, self.longest = here.peers.meet("prepare()", self.dealer.steps(len(self.whole_order())))
            if self.longest and not shortest:
                raise _one_is_empty()

    def whole_order(self) -> Any:
        if not self.standard:
            return self.order
        whole, samples = copy.copy(self.order), len(self.order.dataset)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = min(samples, self.order.total_size)
        whole.drop_last = True
        return whole

    def length(self) -> int:
        return self.dealer.steps(len(self.whole_order())) if self.longest is None else self.longest

    def batches(self, start: Start) -> Iterator[tuple[Any, Hand]]:
        order = _drawing(start.streams, _lazily(self.whole_order()), 4096 if self.unit == "samples" else 64)
        if self.shared:
            start.opening += islice(order, min(start.position, self.dealer.ranks))
            rest = islice(order, start.position - len(start.opening), None)
            hands = marking_last(self.dealer.deal(rest, start.position, start.opening))
        else:
            hands = islice(self.hands(self.dealer.deal(order, 0, start.opening)), start.position, None)
        dealt: deque[Hand] = deque()

        def tickets() -> Iterator[Any]:
            for number, hand in enumerate(hands, start.position + 1):
                hand.position = hand.position if self.shared else number
                dealt.append(hand)
                plain = hand.items if self.unit == "samples" else hand.items[0]
                if self.loader.num_workers:
                    plain = Ticket(hand.items if self.loader.batch_sampler is None else plain)
                    plain.seed = digest((start.seed, hand.position, self.here.rank))
                yield plain

        self.tickets.source = tickets()
        self.inner.generator.manual_seed(digest((start.seed, self.here.rank)))
        hand = None
        for batch in self.inner:
            hand = dealt.popleft() if dealt else hand
            assert hand is not None
            yield batch, hand

    def goes_on(self, step: int, has_batch: bool, had_batch: bool) -> bool:
        if self.longest is None:
            return super().goes_on(step, has_batch, had_batch)
        return step < self.longest


class _Tickets:
    source: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.source


class StreamSource(Source):
    """Every rank reads the whole stream, in the same order, and keeps its share."""

    def __init__(self, loader: DataLoader[Any], here: World, shard: bool) -> None:
        super().__init__(loader, here, shard)
        own_loop = not type(loader).__iter__.__qualname__.startswith(("DataLoader.", "StatefulDataLoader."))
        self.unit = "batches" if own_loop or loader.batch_size is None or not self.shared else "samples"
        if self.unit == "samples":  # each rank collates only what it keeps
            self.inner = _copy(loader, collate_fn=list, drop_last=False, pin_memory=False, in_order=True)
            self.deal_to(loader.batch_size or 1, loader.drop_last)
        else:
            self.inner = _copy(loader, in_order=True)
            self.deal_to(1, loader.drop_last and self.shared)
        self.keeper: Any = self.inner if _is_stateful(loader) else None
        if self.keeper is None and not loader.num_workers and hasattr(loader.dataset, "load_state_dict"):
            self.keeper = loader.dataset

    def length(self) -> int:
        dataset: Any = self.loader.dataset
        return self.dealer.steps(len(dataset if self.unit == "samples" else self.loader))

    def batches(self, start: Start) -> Iterator[tuple[Any, Hand]]:
        self.inner.generator.manual_seed(start.seed if self.shared else digest((start.seed, self.here.rank)))
        if start.snapshot is not None:
            self.keeper.load_state_dict(start.snapshot["stream"])
            start.streams.state, start.opening[:] = start.snapshot["random"], start.snapshot["opening"]
        pulled = _drawing(start.streams, _lazily(self.inner), 1)
        items = chain.from_iterable(pulled) if self.unit == "samples" else pulled
        if start.snapshot is None:  # it cannot resume by itself, so what was used is read again and dropped
            start.opening += islice(items, min(start.position, self.dealer.ranks))
            items = islice(items, start.position - len(start.opening), None)

        def noting(hands: Iterator[Hand]) -> Iterator[Hand]:
            for hand in hands:  # before the next is read ahead
                if self.keeper is not None:
                    stream, opening = copy.deepcopy(self.keeper.state_dict()), start.opening * (self.dealer.ranks > 1)
                    hand.snapshot = {"stream": stream, "random": start.streams.state, "opening": opening}
                yield hand

        for hand in self.hands(noting(self.dealer.deal(items, start.position, start.opening))):
            yield self.loader.collate_fn(hand.items) if self.unit == "samples" else hand.items[0], hand


def source_for(loader: DataLoader[Any], here: World, shard: bool) -> Source:
    return (StreamSource if isinstance(loader.dataset, IterableDataset) else MapSource)(loader, here, shard)
