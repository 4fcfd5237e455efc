"""The footprint of FSDP.

An all-gather fills a buffer, from which the weights are copied out. The forward pass keeps that buffer until the next
one is copied out, and the backward pass gathers one block ahead. A reduce-scatter's input stays until the next begins.
"""

from dataclasses import dataclass

from shardwright.engines.footprints.base import Footprint, Setting
from shardwright.planning.dtypes import is_always_autocast
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.timeline import Event, Span, Timeline


@dataclass(eq=False)
class _Group:
    reshard: str
    weights: int = 0  # bytes, as they are gathered
    frozen: int = 0  # of those
    gradients: int = 0  # bytes, as they are reduced
    is_gathered: bool = False
    in_backward: bool = False
    unreduced: int = 0  # bytes of this pass's gradients
    accumulated: int = 0  # and of earlier passes', which wait for the step
    has_shards: bool = False  # of gradients

    @property
    def kept(self) -> int:
        """The bytes that stay gathered from one step to the next."""
        return self.frozen if self.reshard == "step" else 0


class Fsdp(Footprint):
    gathers_narrowed = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.groups = {fqn: _Group(reshard) for fqn, reshard in setting.reshard.items()}
        self.gathered_bytes: dict[TensorInfo, int] = {}
        for info, fqn in setting.groups.items():
            size = self._part(info) // (2 if is_always_autocast(info, setting.model.compute) else 1)
            self.gathered_bytes[info] = info.four_bit.nbytes if info.four_bit else size
            self.groups[fqn].weights += self.gathered_bytes[info]
            self.groups[fqn].frozen += 0 if info.trains else self.gathered_bytes[info]
            self.groups[fqn].gradients += self._part(info) if info.trains else 0
        self.root = self.groups[""]
        self.is_offloaded = setting.offload == "all"
        self.order: list[_Group] = []  # of the forward pass
        self.running: _Group | None = None  # the block whose backward has begun
        self.receiving = self.sending = 0  # the buffers of the latest all-gather and reduce-scatter
        self.backward_has_begun = False

    def _part(self, info: TensorInfo) -> int:
        """Returns the bytes that tensor parallelism leaves a rank, which are what FSDP shards."""
        return info.nbytes // self.setting.options.tensor_parallel if info.split else info.nbytes

    def begin_window(self, timeline: Timeline) -> None:
        self.buffers = sum(group.kept for group in self.groups.values())

    def follow(self, span: Span) -> int:
        event, group = span.event, self.groups.get(span.fqn) if span.fqn else None
        if event is Event.START:
            self.order, self.backward_has_begun = [], False
            return self._gather(self.root)
        if event is Event.LOSS:
            self.backward_has_begun = True
            self._drop_receiving()
        elif event is Event.END:
            return self._finish()
        elif group is None:
            return super().follow(span)
        elif event is Event.ENTER and not self.backward_has_begun:
            self.order.append(group)
            return self._gather(group)
        elif event is Event.LEAVE and not self.backward_has_begun and group.reshard == "forward":
            self._free(group)
        elif event is Event.ENTER_BACKWARD and group is not self.running:
            return self._begin_backward(group)
        elif event is Event.LEAVE_BACKWARD and group is self.running:
            self.running = None
            return self._reduce(group)
        return 0

    def on_gradient(self, info: TensorInfo) -> int:
        if info not in self.gathered_bytes:
            return super().on_gradient(info)
        self.groups[self.setting.groups[info]].unreduced += self.gathered_bytes[info]
        self.buffers += self.gathered_bytes[info]
        return 0

    def _gather(self, group: _Group) -> int:
        if group.is_gathered:
            return 0
        earlier, size = self._drop_receiving(), group.weights - group.kept
        group.is_gathered, self.receiving = True, size if self.shards > 1 else 0
        self.buffers += size + self.receiving
        return earlier

    def _drop_receiving(self) -> int:
        dropped, self.receiving = self.receiving, 0
        self.buffers -= dropped
        return dropped

    def _free(self, group: _Group) -> None:
        self.buffers -= group.weights - group.kept if group.is_gathered else 0
        group.is_gathered = False

    def _begin_backward(self, group: _Group) -> int:
        before = self.gradients + self.buffers
        highest = self._reduce(self.running) + self.gradients + self.buffers if self.running else before
        self.running = group
        self._gather(group)
        highest = max(highest, self.gradients + self.buffers)
        self._drop_receiving()
        if group in self.order:
            del self.order[len(self.order) - 1 - self.order[::-1].index(group) :]
        if self.order and not self.order[-1].is_gathered and self.shards > 1:
            self.receiving = self.order[-1].weights
            self.buffers += self.receiving
        return max(highest - self.gradients - self.buffers, 0)

    def _reduce(self, group: _Group) -> int:
        """Widens the group's gradients, frees its weights, and copies the gradients into a buffer to be sent."""
        before = self.gradients + self.buffers
        whole = group.gradients if group.unreduced or group.accumulated else 0
        self.buffers += whole - group.unreduced - group.accumulated
        highest = max(before, self.gradients + self.buffers)
        group.unreduced = group.accumulated = 0
        if group.reshard != "step":
            self._free(group)
        if group.reshard == "step" and not self.is_last:
            group.accumulated = whole
        else:
            self.buffers += whole - self.sending
            highest = max(highest, self.gradients + self.buffers)
            self.buffers, self.sending = self.buffers - whole, whole
            highest = max(highest, self.gradients + self.buffers + whole // self.shards)
            self.gradients += 0 if group.has_shards or self.is_offloaded else whole // self.shards
            group.has_shards = True
        return max(highest - self.gradients - self.buffers, 0)

    def _finish(self) -> int:
        highest = 0
        for group in filter(None, (self.running, self.root)):
            highest = max(highest, self._reduce(group) + self.gradients + self.buffers)
        self._drop_receiving()
        self.buffers, self.sending, self.running = self.buffers - self.sending, 0, None
        for group in self.groups.values():
            if group.reshard != "step" or self.is_last:
                self._free(group)
        return highest - self.gradients - self.buffers

    def stepped(self) -> dict[TensorInfo, int]:
        sharded = self.gathered_bytes
        return {info: self._part(info) // (self.shards if info in sharded else 1) for info in self.trained}
