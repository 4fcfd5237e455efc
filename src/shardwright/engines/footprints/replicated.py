"""The footprints of the engines under which every rank has all weights."""

from shardwright.engines.footprints.base import Footprint, Setting
from shardwright.engines.zero_sizes import zero_sizes
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.timeline import Timeline

_BUCKET = 25 << 20  # bytes, as DDP cuts them


class Ddp(Footprint):
    """The buckets stay. Gradients that accumulate are tensors of their own until the last backward pass."""

    def begin_window(self, timeline: Timeline) -> None:
        self.gradients = self.full_gradients
        if self.setting.options.comm_hook == "powersgd":  # which keeps the errors of all its approximations
            self.buffers = self.full_gradients

    def on_gradient(self, info: TensorInfo) -> int:
        self.gradients += info.nbytes * (self.is_first - self.is_last)
        compresses = self.is_last and self.setting.options.comm_hook
        return min(max(_BUCKET, info.nbytes), self.full_gradients) // 2 if compresses else 0


def _fullest_share(trained: list[TensorInfo], ranks: int) -> list[TensorInfo]:
    """Gives each tensor, from the largest down, to the rank that has least, as fairscale does."""
    shares: list[list[TensorInfo]] = [[] for _ in range(min(ranks, len(trained)) or 1)]
    sizes = [0] * len(shares)
    for info in sorted(trained, key=lambda info: -info.nbytes):
        rank = sizes.index(min(sizes))
        shares[rank].append(info)
        sizes[rank] += info.nbytes
    return shares[sizes.index(max(sizes))]


class ShardedState(Ddp):
    def stepped(self) -> dict[TensorInfo, int]:
        return {info: info.nbytes for info in _fullest_share(self.trained, self.shards)}


class ShardedGradients(Footprint):
    """Another rank's gradient is freed once it is sent, and a host that runs ahead learns that only at the end."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.owned = set(_fullest_share(self.trained, self.shards))

    def on_gradient(self, info: TensorInfo) -> int:
        if self.is_first and info in self.owned:
            self.gradients += info.nbytes
        else:
            self.buffers += info.nbytes
        return 0

    def end_backward(self) -> int:
        held, self.buffers = self.buffers, 0
        return held

    def stepped(self) -> dict[TensorInfo, int]:
        return {info: info.nbytes for info in self.owned}


class Zero1(Footprint):
    """Gradients go through a bucket, which is copied to be sent, into a buffer for this rank's partition."""

    reduces_each_pass = False

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        sizes = zero_sizes(self.trained, shards_params=False) | dict(setting.options.tuning)
        itemsize = max((info.dtype.itemsize for info in self.trained), default=0)
        self.bucket = int(sizes["reduce_bucket_size"]) * itemsize
        self.buckets = self.bucket * (2 if sizes.get("overlap_comm") else 1)
        self.waiting = 0  # bytes in the bucket
        self.has_buckets = self.has_partition = False  # in this pass
        self.pieces, self.partition = self._fullest_partition()

    def _fullest_partition(self) -> tuple[dict[TensorInfo, int], int]:
        """Returns the bytes that a rank steps of each tensor, and the size of those tensors, which it keeps whole."""
        size = -(-self.full_gradients // self.shards) or 1
        pieces: list[dict[TensorInfo, int]] = [{} for _ in range(self.shards)]
        whole, start = [0] * self.shards, 0
        for info in self.trained:
            end = start + info.nbytes
            for rank in range(start // size, -(-end // size)):
                pieces[rank][info] = min(end, (rank + 1) * size) - max(start, rank * size)
                whole[rank] += info.nbytes
            start = end
        return pieces[whole.index(max(whole))], max(whole)

    def on_gradient(self, info: TensorInfo) -> int:
        if self.reduces_each_pass or self.is_first:
            self.buffers += info.nbytes
        return self._add_to_bucket(info) if self.reduces_each_pass and not self.setting.options.find_unused else 0

    def end_backward(self) -> int:
        if not (self.is_last or self.reduces_each_pass):
            return 0
        highest = 0
        if not self.reduces_each_pass or self.setting.options.find_unused:
            for info in self.trained:
                highest = max(highest, self._add_to_bucket(info) + self.gradients + self.buffers)
        highest = max(highest, self._reduce() + self.gradients + self.buffers)
        self.gradients, self.buffers, self.has_buckets, self.has_partition = self.partition, 0, False, False
        return highest - self.partition

    def _add_to_bucket(self, info: TensorInfo) -> int:
        self.buffers += 0 if self.has_buckets else self.buckets
        briefly = self._reduce() if self.waiting and self.waiting + info.nbytes > self.bucket else 0
        self.waiting, self.has_buckets = self.waiting + info.nbytes, True
        moved = info.nbytes if info.nbytes <= self.bucket else 0
        self.buffers -= moved
        return briefly + moved

    def _reduce(self) -> int:
        oversized = self.waiting if self.waiting > self.bucket else 0
        new = 0 if self.has_partition else self.partition  # it is allocated once the copy is gone
        briefly = oversized + max(self.waiting - new, 0)
        self.gradients, self.buffers = self.gradients + new, self.buffers - oversized
        self.waiting, self.has_partition = 0, True
        return briefly

    def stepped(self) -> dict[TensorInfo, int]:
        return self.pieces


class Zero2(Zero1):
    reduces_each_pass = True
