"""Splits one order of samples, which all ranks share, into each rank's batches.

A *global batch* is the next `size * ranks` items of the order, and a *local batch* is one rank's share of it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any


@dataclass(kw_only=True)
class LocalBatch:
    """One rank's share of a global batch, before it is loaded or collated."""

    items: list[Any]
    real: int  # the number of leading items that are not padding
    position: int  # items of the order that are used up after this batch
    last: bool = False
    snapshot: Any = None  # the state of a stream that can resume by itself


@dataclass(frozen=True, kw_only=True)
class BatchSharder:
    """Gives one rank its local batches. All ranks get the same number of them, with equal lengths."""

    rank: int
    ranks: int
    size: int  # items in a full local batch
    drop_last: bool = False
    interleave: bool = False  # as in `DistributedSampler`; otherwise each rank gets consecutive items

    def steps(self, items: int) -> int:
        """Returns the number of batches in an order of that many items."""
        per_rank = -(-items // self.ranks)
        if self.drop_last:
            return per_rank // self.size if self.interleave else items // (self.size * self.ranks)
        return -(-per_rank // self.size)

    def shard(self, order: Iterable[Any], position: int, head: list[Any]) -> Iterator[LocalBatch]:
        """Shards an order that starts at `position`. Padding repeats the epoch's first items, which `head` collects."""
        order, width = iter(order), self.size * self.ranks
        while items := list(islice(order, width)):
            head += items[: self.ranks - len(head)]
            real, position = len(items), position + len(items)
            items += [head[index % len(head)] for index in range(-real % self.ranks)]
            if self.drop_last and (len(items) if self.interleave else real) < width:
                return
            share = len(items) // self.ranks
            start = self.rank * share
            mine = range(self.rank, len(items), self.ranks) if self.interleave else range(start, start + share)
            yield LocalBatch(
                items=[items[index] for index in mine], real=sum(index < real for index in mine), position=position
            )


def marking_last(batches: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
    """Reads one batch ahead, to set `last`."""
    held = next(batches, None)
    while held is not None:
        following = next(batches, None)
        held.last = following is None
        yield held
        held = following
