"""Moves one bucket of tensors between their shards and their owners, in one all-to-all each way.

A bucket's tensors have one dtype, and are ordered by owner. The bytes travel through the device even under offload,
since only the device has a process group for the ranks that split a tensor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwright.distributed.sharding import ShardSpec


class Parcel(NamedTuple):
    spec: ShardSpec  # how the tensor is sharded
    owner: int
    shard: torch.Tensor  # this rank's


def to_owners(parcels: Sequence[Parcel], device: torch.device, home: torch.device) -> list[torch.Tensor]:
    """Returns the full tensors that this rank owns, on `home`. All ranks call it."""
    mine, by_owner, by_holder = _counts(parcels)
    sent = torch.cat([parcel.shard.reshape(-1) for parcel in parcels]).to(device)
    received = _all_to_all(sent, by_owner, by_holder, parcels).to(home)
    del sent
    wholes = [torch.empty(parcel.spec.shape, dtype=received.dtype, device=home) for parcel in mine]
    places = _places(mine, wholes)
    lengths = [spec.numel(rank) for spec, _, rank in places]
    for (spec, whole, rank), shard in zip(places, received.split(lengths), strict=True):
        spec.put(whole, shard, rank)
    return wholes


def from_owners(parcels: Sequence[Parcel], wholes: Sequence[torch.Tensor], device: torch.device) -> None:
    """Writes the owners' full tensors to the shards. `wholes` are this rank's. All ranks call it."""
    mine, by_owner, by_holder = _counts(parcels)
    like = parcels[0].shard
    pieces = [spec.select(whole, rank).reshape(-1) for spec, whole, rank in _places(mine, wholes)]
    sent = torch.cat(pieces or [like.new_empty(0)]).to(device, like.dtype)
    del pieces
    _fill([parcel.shard for parcel in parcels], _all_to_all(sent, by_holder, by_owner, parcels).to(like.device))


def _counts(parcels: Sequence[Parcel]) -> tuple[list[Parcel], list[int], list[int]]:
    """Returns this rank's own parcels, the elements that it holds for each owner, and those each rank holds for it."""
    shards = parcels[0].spec.shards
    mine = [parcel for parcel in parcels if parcel.owner == shards.rank]
    by_owner = [0] * shards.size
    for parcel in parcels:
        by_owner[parcel.owner] += parcel.shard.numel()
    return mine, by_owner, [sum(parcel.spec.numel(rank) for parcel in mine) for rank in range(shards.size)]


def _places(mine: Sequence[Parcel], wholes: Sequence[torch.Tensor]) -> list[tuple[ShardSpec, torch.Tensor, int]]:
    """Lists the shards of the full tensors: what the first rank holds of each, then the second, and so on."""
    ranks = range(mine[0].spec.shards.size if mine else 0)
    return [(parcel.spec, whole, rank) for rank in ranks for parcel, whole in zip(mine, wholes, strict=True)]


def _all_to_all(sent: torch.Tensor, sends: list[int], receives: list[int], parcels: Sequence[Parcel]) -> torch.Tensor:
    received = sent.new_empty(sum(receives))
    dist.all_to_all_single(received, sent, receives, sends, group=parcels[0].spec.shards.group)
    return received


def _fill(targets: list[torch.Tensor], flat: torch.Tensor) -> None:
    for target, values in zip(targets, flat.split([target.numel() for target in targets]), strict=True):
        target.copy_(values.view(target.shape))
