"""One epoch's batches for this rank, from a map-style dataset or from a stream.

Loading itself is left to a copy of the user's loader, with its class, collator and workers. The private
attributes of `DataLoader` that we use are here.
"""

import copy
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain, count, islice, repeat
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from shardwright.data import hf_streams
from shardwright.data.deal import Dealer, Hand, marking_last
from shardwright.data.passes import Pass
from shardwright.data.randomness import Reseeding, Ticket, shufflers
from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError

_EDITABLE = ("collate_fn", "worker_init_fn", "pin_memory")


def _is_stateful(loader: Any) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(loader).__mro__)


def _copy(loader: DataLoader[Any], **changes: Any) -> Any:
    twin = copy.copy(loader)
    vars(twin).update(changes, _iterator=None, generator=torch.Generator("cpu"))
    return twin


def _drawing(start: Pass, items: Iterator[Any], chunks: Iterator[int]) -> Iterator[Any]:
    """Pulls the items under the pass's random streams, several at a time, since swapping streams is slow."""
    for chunk in chunks:
        with start.drawing():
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

    def __init__(self, loader: DataLoader[Any], mesh: Mesh, shard: bool) -> None:
        self.loader, self.mesh = loader, mesh
        parts = shufflers(loader)
        self.shared = shard and not any(vars(part).get("num_replicas", 1) > 1 for part in parts)
        self.idle: list[Any] = []  # copies of the loader, which keep their persistent workers between passes

    def collates_in_workers(self) -> bool:
        return self.loader.num_workers > 0

    def batches(self, start: Pass) -> Generator[tuple[Any, Hand], None, None]:
        inner = self.idle.pop() if self.idle else self.new_inner()  # passes that overlap cannot share one
        try:
            yield from self.read(inner, start)
        finally:
            self.idle.append(inner)

    def follow_edits(self, prepared: Any) -> None:
        """Takes up what the script has set on the prepared loader since the last pass."""
        changed = {name: value for name in _EDITABLE if (value := vars(prepared)[name]) is not vars(self.loader)[name]}
        if changed:
            self.loader, self.idle = copy.copy(self.loader), []
            vars(self.loader).update(changed)

    def new_inner(self) -> Any:
        raise NotImplementedError

    def read(self, inner: Any, start: Pass) -> Iterator[tuple[Any, Hand]]:
        raise NotImplementedError

    def fast_forward(self, start: Pass) -> None:
        """Leaves the random state as it is at the pass's position, without loading a batch."""
        if start.snapshot is not None:
            start.streams.state = start.snapshot["random"]

    def collate(self, items: list[Any], start: Pass) -> Any:
        """Makes a batch of some of the items in the pass's current hand."""
        raise NotImplementedError

    def length(self) -> int:
        raise NotImplementedError

    def deal_to(self, size: int, drop_last: bool, interleave: bool = False) -> None:
        rank, ranks = (self.mesh.data.rank, self.mesh.data.size) if self.shared else (0, 1)
        self.dealer = Dealer(rank, ranks, size, drop_last, interleave)

    def hands(self, hands: Iterator[Hand], first: Hand | None = None) -> Iterator[Hand]:
        return marking_last(hands if self.shared or self.mesh.data.size == 1 else self.until_all_end(hands, first))

    def until_all_end(self, hands: Iterator[Hand], first: Hand | None) -> Iterator[Hand]:
        """Each rank has data of its own. One that runs out repeats its first batch until the others do too."""
        latest = first
        for step in count():
            hand = next(hands, None)
            first, latest = first or hand, hand or latest
            if not self.goes_on(step, hand is not None, first is not None):
                return
            assert first is not None and latest is not None
            yield hand or Hand(first.items, 0, latest.position, snapshot=latest.snapshot)

    def goes_on(self, step: int, has_batch: bool, had_batch: bool) -> bool:
        low, high = self.mesh.control.barrier("the next batch of a loader", has_batch + had_batch)
        if high == 2 and low == 0:
            raise _one_is_empty()
        return high == 2


class MapSource(Source):
    def __init__(self, loader: DataLoader[Any], mesh: Mesh, shard: bool) -> None:
        super().__init__(loader, mesh, shard)
        batcher: Any = loader.batch_sampler
        regular = loader.batch_size is not None or type(batcher) is BatchSampler
        self.order: Any = batcher.sampler if regular else loader.sampler if batcher is None else batcher
        self.standard = regular and type(self.order) is DistributedSampler and self.order.num_replicas == mesh.data.size
        self.shared |= self.standard
        self.unit = "samples" if regular else "batches"
        self.deal_to(batcher.batch_size if regular else 1, bool(getattr(batcher, "drop_last", False)), self.standard)
        self.slot = "sampler" if batcher is None else "batch_sampler"
        self.longest: int | None = None
        self.count_longest()

    def follow_edits(self, prepared: Any) -> None:
        super().follow_edits(prepared)
        batcher: Any = self.loader.batch_sampler
        if self.unit == "samples" and batcher.batch_size != self.dealer.size:
            self.deal_to(batcher.batch_size, batcher.drop_last, self.standard)
            self.count_longest()

    def count_longest(self) -> None:
        if not self.shared and hasattr(self.order, "__len__"):
            shortest, self.longest = self.mesh.control.barrier("prepare()", self.dealer.steps(len(self.whole_order())))
            if self.longest and not shortest:
                raise _one_is_empty()

    def new_inner(self) -> Any:
        loader = self.loader
        dataset = Reseeding(loader.dataset) if loader.num_workers else loader.dataset
        inner = _copy(loader, dataset=dataset, **{self.slot: _Tickets()}, in_order=True)
        if _is_stateful(loader) and type(loader).__iter__.__qualname__.startswith("StatefulDataLoader"):
            inner.__class__ = DataLoader  # the position is ours to keep
        return inner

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

    def drawn_order(self, start: Pass) -> Iterator[Any]:
        # A sampler may draw once more as it ends, which a peek must not make it do.
        chunks = chain([2 * self.dealer.size * self.dealer.ranks], repeat(4096 if self.unit == "samples" else 64))
        return _drawing(start, _lazily(self.whole_order()), chunks)

    def fast_forward(self, start: Pass) -> None:
        used = start.position if self.shared else start.position * self.dealer.size
        deque(islice(self.drawn_order(start), used + self.dealer.size * self.dealer.ranks), maxlen=0)

    def read(self, inner: Any, start: Pass) -> Iterator[tuple[Any, Hand]]:
        order = self.drawn_order(start)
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
                yield self.ticket(hand.items, start.seed, hand.position)

        getattr(inner, self.slot).source = tickets()
        inner.generator.manual_seed(digest((start.seed, self.mesh.data.rank)))
        hand = None
        for batch in inner:
            hand = dealt.popleft() if dealt else hand
            assert hand is not None
            yield batch, hand

    def ticket(self, items: list[Any], seed: int, position: int) -> Any:
        indexes = items if self.unit == "samples" else items[0]
        if not self.loader.num_workers:
            return indexes
        ticket = Ticket(items if self.loader.batch_sampler is None else indexes)
        ticket.seed = digest((seed, position, self.mesh.data.rank))
        return ticket

    def collate(self, items: list[Any], start: Pass) -> Any:
        inner = self.new_inner()
        vars(inner).update(num_workers=min(inner.num_workers, 1), persistent_workers=False)
        getattr(inner, self.slot).source = iter([self.ticket(items, start.seed, start.position)])
        return next(iter(inner), None)

    def goes_on(self, step: int, has_batch: bool, had_batch: bool) -> bool:
        if self.longest is None:
            return super().goes_on(step, has_batch, had_batch)
        return step < self.longest


class _Tickets:
    source: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.source


class StreamSource(Source):
    """Every rank reads the whole stream, in the same order, and keeps its share, unless the stream shards itself."""

    def __init__(self, loader: DataLoader[Any], mesh: Mesh, shard: bool) -> None:
        super().__init__(loader, mesh, shard)
        if self.shared and hf_streams.is_split_among_ranks(loader.dataset, mesh):
            self.shared = False
        own_loop = not type(loader).__iter__.__qualname__.startswith(("DataLoader.", "StatefulDataLoader."))
        self.unit = "batches" if own_loop or loader.batch_size is None or not self.shared else "samples"
        if self.unit == "samples":
            self.deal_to(loader.batch_size or 1, loader.drop_last)
        else:
            self.deal_to(1, loader.drop_last and self.shared)
        self.loses_samples_in_state = hf_streams.has_shuffle_buffer(loader.dataset)

    def length(self) -> int:
        dataset: Any = self.loader.dataset
        return self.dealer.steps(len(dataset if self.unit == "samples" else self.loader))

    def new_inner(self) -> Any:
        if self.unit == "samples":  # each rank collates and pins only what it keeps
            return _copy(self.loader, collate_fn=list, drop_last=False, pin_memory=False, in_order=True)
        return _copy(self.loader, in_order=True)

    def keeper(self, inner: Any) -> Any:
        """The object whose `state_dict` holds the exact position, if there is one."""
        if self.loses_samples_in_state:
            return None
        if _is_stateful(inner):
            return inner
        return inner.dataset if not inner.num_workers and hasattr(inner.dataset, "load_state_dict") else None

    def read(self, inner: Any, start: Pass) -> Iterator[tuple[Any, Hand]]:
        if not inner.num_workers:
            vars(inner)["dataset"] = hf_streams.with_own_position(self.loader.dataset)
        keeper, position = self.keeper(inner), start.position
        snapshot = None if keeper is None else start.snapshot
        seed = start.seed if self.shared else digest((start.seed, self.mesh.data.rank))
        inner.generator.manual_seed(seed)
        if snapshot is not None:
            start.opening[:] = snapshot["opening"]
            if (
                not self.shared and self.mesh.data.size > 1
            ):  # its first batch is the padding, should this rank end early
                with start.drawing():
                    start.opening[:] = islice(inner, 1)
                inner.generator.manual_seed(seed)
            keeper.load_state_dict(copy.deepcopy(snapshot["stream"]))
            start.streams.state = snapshot["random"]
        pulled = _drawing(start, _lazily(inner), repeat(1))
        items = chain.from_iterable(pulled) if self.unit == "samples" else pulled
        if snapshot is None:  # it cannot resume by itself, so what was used is read again and dropped
            start.opening += islice(items, min(position, self.dealer.ranks))
            items = islice(items, position - len(start.opening), None)

        def noting(hands: Iterator[Hand]) -> Iterator[Hand]:
            for hand in hands:  # before the next is read ahead
                if keeper is not None:
                    hand.snapshot = {
                        "stream": copy.deepcopy(keeper.state_dict()),
                        "random": start.streams.state,
                        "opening": list(start.opening) if self.dealer.ranks > 1 else [],
                    }
                yield hand

        first = Hand(start.opening[:1], 0, position, snapshot=snapshot) if start.opening else None
        for hand in self.hands(noting(self.dealer.deal(items, position, start.opening)), first):
            yield self.pinned(self.loader.collate_fn(hand.items)) if self.unit == "samples" else hand.items[0], hand

    def collates_in_workers(self) -> bool:
        return self.unit != "samples" and super().collates_in_workers()

    def pinned(self, batch: Any) -> Any:
        """Pins a batch that was collated here as the loader would have, so that its copy can overlap."""
        if self.loader.pin_memory and self.mesh.device.type not in ("cpu", "mps"):  # torch cannot pin for MPS
            return pin_memory(batch)
        return batch

    def collate(self, items: list[Any], start: Pass) -> Any:
        return self.loader.collate_fn(items)


def source_for(loader: DataLoader[Any], mesh: Mesh, shard: bool) -> Source:
    return (StreamSource if isinstance(loader.dataset, IterableDataset) else MapSource)(loader, mesh, shard)
