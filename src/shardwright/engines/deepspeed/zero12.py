"""ZeRO 1 and 2: every rank has the full parameters in a flat buffer, and steps one partition of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardwright._compat.deepspeed import starting
from shardwright._compat.zero12 import FlatBuffer
from shardwright.distributed.sharding import FlatShard
from shardwright.engines.base import ParamInfo
from shardwright.engines.deepspeed.common import Zero, config_for
from shardwright.loading.place import Staged
from shardwright.planning.plan import ModelPlan


class Zero12(Zero):
    """Stage 1 reduces gradients once for a step, and stage 2 in every backward pass."""

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.defers_reduction = not self.capabilities.shards_gradients
        as_they_come = self.capabilities.shards_gradients and not self.options.find_unused
        self.flat_buffers: list[tuple[FlatBuffer, list[ParamInfo]]] = []  # one for each dtype
        for dtype in dict.fromkeys(info.dtype for info in self.trained):
            infos = [info for info in self.trained if info.dtype == dtype]
            self.flat_buffers.append((self.flatten(infos, as_they_come), infos))
        self.note_views()
        self.watch_gradients(as_they_come)

    def flatten(self, infos: list[ParamInfo], as_they_come: bool) -> FlatBuffer:
        """Moves parameters of one dtype into a buffer, and gives each the optimizer shard in this rank's partition."""
        with starting(self.mesh.device):
            buffer = FlatBuffer([info.tensor for info in infos], config_for(self, infos), as_they_come)
        self.apply_timeout(buffer.group)
        for info in infos:
            spec = FlatShard(
                shape=info.shape,
                shards=self.mesh.shard,
                replicas=self.mesh.replicate,
                partition=buffer.partition_numel,
                offset=buffer.offset_of(info.tensor),
            )
            self.set_optim_shard(info, spec, spec.select(info.tensor.detach()))
        return buffer

    def reduce(self, arrived: set[int]) -> None:
        for buffer, infos in self.flat_buffers:
            if not self.as_they_come:
                self.fill_missing_gradients(infos)
            for info, gradient in zip(infos, buffer.reduce(), strict=True):
                if not self.as_they_come or info.index in arrived:
                    self.add_reduced(info, None if gradient is None else info.grad_spec.select(gradient))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        yield
        for buffer, _ in self.flat_buffers:
            buffer.all_gather()
