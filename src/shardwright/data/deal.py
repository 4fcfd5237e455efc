"""Deals one shared order of samples out to the ranks, step by step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any


@dataclass
class Hand:
    """One rank's share of one step."""

    items: list[Any]
    real: int  # the leading items that are not padding
    position: int  # items of the shared order that are used up after this step
    last: bool = False
    snapshot: Any = None  # of a stream that can resume by itself


@dataclass(frozen=True)
class Dealer:
    rank: int
    ranks: int
    size: int  # items in a full hand
    drop_last: bool = False
    interleave: bool = False  # as `DistributedSampler` deals; otherwise each rank gets a run

    def steps(self, items: int) -> int:
        per_rank = -(-items // self.ranks)
        if self.drop_last:
            return per_rank // self.size if self.interleave else items // (self.size * self.ranks)
        return -(-per_rank // self.size)

    def deal(self, order: Iterable[Any], position: int, opening: list[Any]) -> Iterator[Hand]:
        """`order` starts at `position`. Padding repeats the epoch's first items, which `opening` collects."""
        order, width = iter(order), self.size * self.ranks
        while run := list(islice(order, width)):
            opening += run[: self.ranks - len(opening)]
            real, position = len(run), position + len(run)
            run += [opening[index % len(opening)] for index in range(-real % self.ranks)]
            if self.drop_last and (len(run) if self.interleave else real) < width:
                return
            share = len(run) // self.ranks
            start = self.rank * share
            places = range(self.rank, len(run), self.ranks) if self.interleave else range(start, start + share)
            yield Hand([run[place] for place in places], sum(place < real for place in places), position)


def marking_last(hands: Iterator[Hand]) -> Iterator[Hand]:
    held = next(hands, None)
    while held is not None:
        following = next(hands, None)
        held.last = following is None
        yield held
        held = following
