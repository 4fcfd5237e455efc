"""One epoch's batches for this rank, from a map-style dataset or from a stream.

Loading itself is left to an *inner loader*: a copy of the user's, with its class, collator and workers.
"""

import copy
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain, count, islice, repeat
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from shardwright._compat import dataloader
from shardwright.data import hf_streams
from shardwright.data.iteration import Iteration
from shardwright.data.randomness import ReseedingDataset, SeededIndices, shufflers_of
from shardwright.data.sharder import BatchSharder, LocalBatch, marking_last
from shardwright.distributed.batch_groups import WHEN_KNOWN, layout_of
from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError

_EDITABLE = ("collate_fn", "worker_init_fn", "pin_memory")


def _inner_loader(loader: DataLoader[Any], **changes: Any) -> Any:
    """Returns a copy that keeps batches in order, and draws its workers' seeds from a generator of its own."""
    return dataloader.copy_loader(loader, **changes, in_order=True, generator=torch.Generator("cpu"))


def _drawing(iteration: Iteration, items: Iterator[Any], chunks: Iterator[int]) -> Iterator[Any]:
    """Pulls the items under the iteration's random streams, several at a time, since swapping streams is slow."""
    for chunk in chunks:
        with iteration.drawing():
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
    """Reads a loader's batches. With a `shared_order`, all ranks draw one order, and each keeps its share of it."""

    counts_samples: bool  # it shards samples, and a position counts them; otherwise whole batches
    sharder: BatchSharder

    def __init__(self, loader: DataLoader[Any], mesh: Mesh, shard: bool) -> None:
        self.loader, self.mesh = loader, mesh
        shufflers = shufflers_of(loader)
        self.shared_order = shard and not any(vars(shuffler).get("num_replicas", 1) > 1 for shuffler in shufflers)
        self.idle: list[Any] = []  # inner loaders, which keep their persistent workers between iterations

    def collates_in_workers(self) -> bool:
        return self.loader.num_workers > 0

    def batches(self, iteration: Iteration) -> Generator[tuple[Any, LocalBatch], None, None]:
        inner = self.idle.pop() if self.idle else self.new_inner()  # iterations that overlap cannot share one
        try:
            yield from self.read(inner, iteration)
        finally:
            self.idle.append(inner)

    def follow_edits(self, prepared: Any) -> None:
        """Takes up what the script has set on the prepared loader since the last iteration."""
        changed = {name: value for name in _EDITABLE if (value := vars(prepared)[name]) is not vars(self.loader)[name]}
        if changed:
            self.loader, self.idle = copy.copy(self.loader), []
            dataloader.set_fields(self.loader, **changed)

    def new_inner(self) -> Any:
        raise NotImplementedError

    def read(self, inner: Any, iteration: Iteration) -> Iterator[tuple[Any, LocalBatch]]:
        raise NotImplementedError

    def fast_forward(self, iteration: Iteration) -> None:
        """Leaves the random state as it is at the iteration's position, without loading a batch."""
        if iteration.snapshot is not None:
            iteration.streams.state = iteration.snapshot["random"]

    def collate(self, items: list[Any], iteration: Iteration) -> Any:
        """Makes a batch of some of the items in the iteration's newest local batch."""
        raise NotImplementedError

    def length(self) -> int:
        raise NotImplementedError

    def set_sharder(self, size: int, drop_last: bool, interleave: bool = False) -> None:
        rank, ranks = (self.mesh.data.rank, self.mesh.data.size) if self.shared_order else (0, 1)
        self.sharder = BatchSharder(rank=rank, ranks=ranks, size=size, drop_last=drop_last, interleave=interleave)

    def aligned(self, batches: Iterator[LocalBatch], first: LocalBatch | None = None) -> Iterator[LocalBatch]:
        """Makes the batches end together on all ranks, and marks the last."""
        if not self.shared_order and self.mesh.data.size > 1:
            batches = self.pad_to_longest(batches, first)
        return marking_last(batches)

    def pad_to_longest(self, local_batches: Iterator[LocalBatch], first: LocalBatch | None) -> Iterator[LocalBatch]:
        """Repeats the first batch on a rank whose own data has run out, until the other ranks' has too."""
        latest = first
        for step in count():
            local = next(local_batches, None)
            first, latest = first or local, local or latest
            if not self.continues(step, local is not None, first is not None):
                return
            assert first is not None and latest is not None
            yield local or LocalBatch(items=first.items, real=0, position=latest.position, snapshot=latest.snapshot)

    def continues(self, step: int, has_batch: bool, had_batch: bool) -> bool:
        low, high = self.mesh.control.barrier("the next batch of a loader", has_batch + had_batch)
        if high == 2 and low == 0:
            raise _one_is_empty()
        return high == 2


class MapSource(Source):
    """Shards the sampler's indices, so that each rank loads only its own samples."""

    def __init__(self, loader: DataLoader[Any], mesh: Mesh, shard: bool) -> None:
        super().__init__(loader, mesh, shard)
        batcher: Any = loader.batch_sampler
        regular = loader.batch_size is not None or type(batcher) is BatchSampler
        self.order: Any = batcher.sampler if regular else loader.sampler if batcher is None else batcher
        # One that counts all of the job's ranks, as by default, is split among the batch groups instead.
        self.is_distributed_sampler = (
            regular
            and type(self.order) is DistributedSampler
            and self.order.num_replicas in (mesh.data.size, mesh.job.size)
        )
        self.shared_order |= self.is_distributed_sampler
        self.counts_samples = regular
        self.set_sharder(
            batcher.batch_size if regular else 1,
            bool(getattr(batcher, "drop_last", False)),
            self.is_distributed_sampler,
        )
        self.sampler_field = "sampler" if batcher is None else "batch_sampler"
        self.longest: int | None = None
        self.count_longest()

    def follow_edits(self, prepared: Any) -> None:
        super().follow_edits(prepared)
        batcher: Any = self.loader.batch_sampler
        if self.counts_samples and batcher.batch_size != self.sharder.size:
            self.set_sharder(batcher.batch_size, batcher.drop_last, self.is_distributed_sampler)
            self.count_longest()

    def count_longest(self) -> None:
        if not self.shared_order and hasattr(self.order, "__len__"):
            shortest, self.longest = self.mesh.control.barrier(
                "prepare()", self.sharder.steps(len(self.global_order()))
            )
            if self.longest and not shortest:
                raise _one_is_empty()

    def new_inner(self) -> Any:
        loader = self.loader
        dataset = ReseedingDataset(loader.dataset) if loader.num_workers else loader.dataset
        inner = _inner_loader(loader, dataset=dataset, **{self.sampler_field: _IndexQueue()})
        if dataloader.has_stateful_iter(loader):
            inner.__class__ = DataLoader  # the position is ours to keep
        return inner

    def global_order(self) -> Any:
        """Returns the sampler. A `DistributedSampler` is copied so that it yields all ranks' indices."""
        if not self.is_distributed_sampler:
            return self.order
        sampler, ranks = self.order, self.mesh.data.size
        if sampler.num_replicas != ranks:
            sampler = DistributedSampler(sampler.dataset, ranks, 0, sampler.shuffle, sampler.seed, sampler.drop_last)
            sampler.set_epoch(self.order.epoch)
        return dataloader.for_all_ranks(sampler)

    def length(self) -> int:
        return self.sharder.steps(len(self.global_order())) if self.longest is None else self.longest

    def drawn_order(self, iteration: Iteration) -> Iterator[Any]:
        # A sampler may draw once more as it ends, which a peek must not make it do.
        chunks = chain([2 * self.sharder.size * self.sharder.ranks], repeat(4096 if self.counts_samples else 64))
        return _drawing(iteration, _lazily(self.global_order()), chunks)

    def fast_forward(self, iteration: Iteration) -> None:
        used = iteration.position if self.shared_order else iteration.position * self.sharder.size
        deque(islice(self.drawn_order(iteration), used + self.sharder.size * self.sharder.ranks), maxlen=0)

    def read(self, inner: Any, iteration: Iteration) -> Iterator[tuple[Any, LocalBatch]]:
        order = self.drawn_order(iteration)
        if self.shared_order:
            iteration.head += islice(order, min(iteration.position, self.sharder.ranks))
            remaining = islice(order, iteration.position - len(iteration.head), None)
            local_batches = marking_last(self.sharder.shard(remaining, iteration.position, iteration.head))
        else:
            local_batches = islice(self.aligned(self.sharder.shard(order, 0, iteration.head)), iteration.position, None)
        pending: deque[LocalBatch] = deque()

        def all_indices() -> Iterator[Any]:
            for number, local in enumerate(local_batches, iteration.position + 1):
                local.position = local.position if self.shared_order else number
                pending.append(local)
                yield self.indices_for(local.items, iteration.seed, local.position)

        getattr(inner, self.sampler_field).source = all_indices()
        inner.generator.manual_seed(digest((iteration.seed, self.mesh.data.rank)))
        local = None
        for batch in inner:
            local = pending.popleft() if pending else local
            assert local is not None
            yield batch, local

    def indices_for(self, items: list[Any], seed: int, position: int) -> Any:
        indices = items if self.counts_samples else items[0]
        if not self.loader.num_workers:
            return indices
        seeded = SeededIndices(items if self.loader.batch_sampler is None else indices)
        seeded.seed = digest((seed, position, self.mesh.data.rank))
        return seeded

    def collate(self, items: list[Any], iteration: Iteration) -> Any:
        inner = self.new_inner()
        dataloader.set_fields(inner, num_workers=min(inner.num_workers, 1), persistent_workers=False)
        getattr(inner, self.sampler_field).source = iter([self.indices_for(items, iteration.seed, iteration.position)])
        return next(iter(inner), None)

    def continues(self, step: int, has_batch: bool, had_batch: bool) -> bool:
        if self.longest is None:
            return super().continues(step, has_batch, had_batch)
        return step < self.longest


class _IndexQueue:
    """An inner loader's sampler, which is given new indices for each iteration."""

    source: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.source


class StreamSource(Source):
    """Every rank reads the whole stream, in the same order, and keeps its share, unless the stream shards itself."""

    def __init__(self, loader: DataLoader[Any], mesh: Mesh, shard: bool) -> None:
        super().__init__(loader, mesh, shard)
        if self.shared_order and hf_streams.is_split_among_ranks(loader.dataset, mesh):
            self.shared_order = False
        self.counts_samples = (
            self.shared_order and loader.batch_size is not None and not dataloader.has_custom_iter(loader)
        )
        if self.counts_samples:
            self.set_sharder(loader.batch_size or 1, loader.drop_last)
        else:
            self.set_sharder(1, loader.drop_last and self.shared_order)
        self.loses_samples_in_state = hf_streams.has_shuffle_buffer(loader.dataset)

    def length(self) -> int:
        dataset: Any = self.loader.dataset
        return self.sharder.steps(len(dataset if self.counts_samples else self.loader))

    def new_inner(self) -> Any:
        if self.counts_samples:  # each rank collates and pins only what it keeps
            return _inner_loader(self.loader, collate_fn=list, drop_last=False, pin_memory=False)
        return _inner_loader(self.loader)

    def position_holder(self, inner: Any) -> Any:
        """Returns the object whose `state_dict` holds the exact position, if there is one."""
        if self.loses_samples_in_state:
            return None
        if dataloader.is_stateful(inner):
            return inner
        return inner.dataset if not inner.num_workers and hasattr(inner.dataset, "load_state_dict") else None

    def read(self, inner: Any, iteration: Iteration) -> Iterator[tuple[Any, LocalBatch]]:
        if not inner.num_workers:
            dataloader.set_fields(inner, dataset=hf_streams.with_own_position(self.loader.dataset))
        position_holder, position = self.position_holder(inner), iteration.position
        snapshot = None if position_holder is None else iteration.snapshot
        seed = iteration.seed if self.shared_order else digest((iteration.seed, self.mesh.data.rank))
        inner.generator.manual_seed(seed)
        if snapshot is not None:
            iteration.head[:] = snapshot["opening"]
            if not self.shared_order and self.mesh.data.size > 1:
                # Its first batch is the padding, should this rank end early.
                with iteration.drawing():
                    iteration.head[:] = islice(inner, 1)
                inner.generator.manual_seed(seed)
            position_holder.load_state_dict(copy.deepcopy(snapshot["stream"]))
            iteration.streams.state = snapshot["random"]
        pulled = _drawing(iteration, _lazily(inner), repeat(1))
        items = chain.from_iterable(pulled) if self.counts_samples else pulled
        if snapshot is None:  # it cannot resume by itself, so what was used is read again and dropped
            iteration.head += islice(items, min(position, self.sharder.ranks))
            items = islice(items, position - len(iteration.head), None)

        def with_snapshots(local_batches: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
            for local in local_batches:  # before the next is read ahead
                if position_holder is not None:
                    local.snapshot = {  # checkpoints hold these keys
                        "stream": copy.deepcopy(position_holder.state_dict()),
                        "random": iteration.streams.state,
                        "opening": list(iteration.head) if self.sharder.ranks > 1 else [],
                    }
                yield local

        first = None
        if iteration.head:
            first = LocalBatch(items=iteration.head[:1], real=0, position=position, snapshot=snapshot)
        for local in self.aligned(with_snapshots(self.sharder.shard(items, position, iteration.head)), first):
            yield self.pinned(self.loader.collate_fn(local.items)) if self.counts_samples else local.items[0], local

    def collates_in_workers(self) -> bool:
        return not self.counts_samples and super().collates_in_workers()

    def pinned(self, batch: Any) -> Any:
        """Pins a batch that was collated here as the loader would have, so that its copy can overlap."""
        if self.loader.pin_memory and self.mesh.device.type not in ("cpu", "mps"):  # torch cannot pin for MPS
            return dataloader.pin_batch(batch)
        return batch

    def collate(self, items: list[Any], iteration: Iteration) -> Any:
        return self.loader.collate_fn(items)


def source_for(loader: DataLoader[Any], mesh: Mesh, shard: bool) -> Source:
    source = (StreamSource if isinstance(loader.dataset, IterableDataset) else MapSource)(loader, mesh, shard)
    if not source.shared_order and mesh.batch.size > 1:
        _require_one_share_in_a_group(loader, mesh)
    return source


def _require_one_share_in_a_group(loader: DataLoader[Any], mesh: Mesh) -> None:
    """Refuses a loader that shards its own data, and visibly does so by `rank`. Every rank calls it."""
    mine = {}
    if not isinstance(loader.dataset, IterableDataset) and hasattr(loader.dataset, "__len__"):
        mine["dataset's length"] = len(loader.dataset)
    for shuffler in shufflers_of(loader):
        if vars(shuffler).get("num_replicas", 1) > 1 and isinstance(rank := vars(shuffler).get("rank"), int):
            mine[f"{type(shuffler).__name__}'s rank"] = rank
    by_rank = mesh.control.gather("prepare()", mine)
    for rank, theirs in enumerate(by_rank):
        first = rank - rank % mesh.batch.size
        for name, value in by_rank[first].items():
            if theirs.get(name) != value:
                raise ShardwrightError(
                    f"ranks {first} and {rank} share a batch under {layout_of(mesh)}, but the loader's {name} is "
                    f"{value} on one and {theirs.get(name)} on the other.",
                    f"Split the data by world().data_rank and data_size, {WHEN_KNOWN}, "
                    "or leave the split to prepare().",
                )
