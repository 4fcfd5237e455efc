"""Under FSDP, which rank steps each whole tensor, in which bucket the tensor travels, and what memory that takes."""

from collections.abc import Iterable, Sequence

from shardwright.planning.tensor_info import TensorInfo

_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 20, 1 << 26  # bytes
_BUCKETS_A_SHARE = 8


def choose_owners(sizes: Sequence[int], loads: list[int]) -> list[int]:
    """Gives each tensor, the largest first, to the rank that has least, and adds it to that rank's entry in `loads`."""
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


def bucket_bytes(total: int, shards: int) -> int:
    """Returns how many bytes an owner receives in one exchange, of tensors that have `total` bytes together."""
    return min(max(total // shards // _BUCKETS_A_SHARE, _SMALLEST_BUCKET), _LARGEST_BUCKET)


def fill_buckets(sizes: Sequence[int], owners: Sequence[int], shards: int) -> list[list[int]]:
    """Returns the indexes of each bucket's tensors, ordered by owner.

    Every owner has a part of each bucket, so that all work at the same time. A tensor over the limit is a part alone.
    """
    limit = bucket_bytes(sum(sizes), shards)
    buckets: list[list[int]] = []
    numbers, filled = [0] * shards, [0] * shards
    for index in sorted(range(len(sizes)), key=lambda index: (owners[index], -sizes[index])):
        owner = owners[index]
        if filled[owner] and filled[owner] + sizes[index] > limit:
            numbers[owner], filled[owner] = numbers[owner] + 1, 0
        if numbers[owner] == len(buckets):
            buckets.append([])
        buckets[numbers[owner]].append(index)
        filled[owner] += sizes[index]
    return buckets


class OwnedMemory:
    """What owners need beyond an even share of the optimizer's state."""

    def __init__(self, infos: Iterable[TensorInfo]) -> None:
        owned = [(info.nbytes, each) for info in infos if (each := info.requirements) and each.takes_owners]
        self.total = sum(nbytes for nbytes, _ in owned)
        self.largest = max((nbytes for nbytes, _ in owned), default=0)
        self.at_once = sum(nbytes for nbytes, each in owned if not each.divisible)
        self.state = sum(nbytes * each.state for nbytes, each in owned)
        self.largest_state = max((nbytes * each.state for nbytes, each in owned), default=0)

    def uneven_state(self, shards: int) -> int:
        """Returns by how much the state of one tensor, which is never split, is over an even share."""
        return int(max(self.largest_state - self.state / shards, 0))

    def buffers(self, shards: int) -> int:
        """Returns the bytes of what one exchange sends and receives."""
        if shards == 1:
            return 0
        return 2 * max(min(bucket_bytes(self.total, shards), self.total // shards), self.largest)

    def whole_tensors(self, shards: int) -> int:
        """Returns the bytes of the whole weights and gradients that an owner holds at one time."""
        return 0 if shards == 1 else max(self.buffers(shards), 2 * self.at_once // shards)
