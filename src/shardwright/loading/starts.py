"""Finds the tensors whose starting values on some rank are not those of rank 0, which then sends them.

A rank keeps only its shard of a sharded tensor, so that is what it compares. Rank 0 sums the other ranks' shards.
"""

from shardwright.distributed.control import digest
from shardwright.distributed.fingerprint import fingerprint
from shardwright.distributed.mesh import Mesh
from shardwright.loading.four_bit import fingerprint_with_scales
from shardwright.loading.transfer import MIB
from shardwright.planning.tensor_info import TensorInfo

_ABSENT = -(1 << 62)  # below every digest and its negative


class Starts:
    """This rank's checksums of the values that the script has built. Making them takes no collective."""

    def __init__(self, tensors: list[TensorInfo], mesh: Mesh) -> None:
        self.tensors, self.control = tensors, mesh.control
        by_shard = set(filter(_is_compared_by_shard, tensors))
        self.count, self.index = (mesh.model.size, mesh.model.rank) if by_shard else (1, 0)
        indices = [self.index]
        if mesh.is_main and by_shard:
            indices = list(range(0 if mesh.copies.size > 1 else 1, self.count))
        # For each of those shards, a checksum of every tensor. It is 0 for a meta tensor.
        self.prints: dict[int, list[int]] = {index: [] for index in indices}
        for info in tensors:
            for index, checksum in zip(indices, self._checksums(info, indices, info in by_shard), strict=True):
                self.prints[index].append(checksum)

    def _checksums(self, info: TensorInfo, indices: list[int], by_shard: bool) -> list[int]:
        if self.control.size == 1 or info.tensor.is_meta:
            return [int(not info.tensor.is_meta)] * len(indices)
        if not by_shard:
            return [fingerprint_with_scales(info.tensor)] * len(indices)
        full = info.tensor.detach().contiguous()
        alike = self.count // info.spec.shards.size  # neighbours hold the same of what tensor parallelism leaves whole
        prints = {index: fingerprint(info.spec.select(full, index)) for index in {index // alike for index in indices}}
        return [prints[index // alike] for index in indices]

    def compare(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        """Returns the tensors of which rank 0 has no value, and those that it must send. All ranks call it."""
        own = first = next(iter(self.prints.values()))
        differs = [0] * len(own)
        if not self._all_agree():
            theirs = self.control.broadcast(self.prints)
            if self.control.rank != 0:
                first = theirs[self.index]
            differs = self.control.all_max([int(a != b) for a, b in zip(own, first, strict=True)])
        blank = [info for info, checksum in zip(self.tensors, first, strict=True) if not checksum]
        sent = [info for info, checksum, other in zip(self.tensors, first, differs, strict=True) if checksum and other]
        return blank, sent

    def _all_agree(self) -> bool:
        """Whether each shard's greatest digest is also its least."""
        message = [_ABSENT] * (2 * self.count)
        for index, prints in self.prints.items():
            message[index] = digest(prints)
            message[self.count + index] = -message[index]
        found = self.control.all_max(message)
        return all(high in (-low, _ABSENT) for high, low in zip(found[: self.count], found[self.count :], strict=True))


def _is_compared_by_shard(info: TensorInfo) -> bool:
    """Small shards on many ranks would cost rank 0 more in calls than they save in bytes."""
    count = info.spec.shards.size
    return count > 1 and not (info.packing or info.format.moves_itself) and info.nbytes >= (count - 2) * MIB
