"""ZeRO 1 and 2: whole weights in one flat buffer, of which each rank steps a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import nn

from shardwright.distributed.sharding import FlatShard
from shardwright.engines.base import ParamInfo, patched
from shardwright.engines.deepspeed.start import Zero, config_for, initialize, starting
from shardwright.loading.place import Staged
from shardwright.planning.plan import ModelPlan


class Zero12(Zero):
    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.parts: list[tuple[Any, list[ParamInfo]]] = []  # DeepSpeed reduces one dtype, so each has an engine
        self.defers_reduction = not self.capabilities.shards_gradients
        for dtype in dict.fromkeys(info.dtype for info in self.trained):
            infos = [info for info in self.trained if info.dtype == dtype]
            self.parts.append((self.partition(infos), infos))
        self.note_views()
        self.start(in_order=self.capabilities.shards_gradients and not self.options.find_unused)

    def partition(self, infos: list[ParamInfo]) -> Any:
        with starting(self) as deepspeed:
            kind = import_module("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer
            links = ("_link_all_hp_params", "_enable_universal_checkpoint", "_create_param_mapping")
            with patched(kind, **dict.fromkeys((*links, "initialize_optimizer_states"), lambda _: None)):
                holder = nn.ParameterList(info.tensor for info in infos)
                started = initialize(deepspeed, self, holder, infos, config_for(self, infos))
        zero = started.optimizer
        mine = zero.parallel_partitioned_bit16_groups[0][self.mesh.shard.rank]
        zero.single_partition_of_fp32_groups[0].data = mine  # the weights are their own masters
        shards, buffer_start = self.mesh.shard, mine.storage_offset() - self.mesh.shard.rank * len(mine)
        for info in infos:
            offset = info.tensor.storage_offset() - buffer_start
            spec = FlatShard(
                shape=info.shape, shards=shards, replicas=self.mesh.replicate, partition=len(mine), offset=offset
            )
            self.step_only(info, spec, spec.select(info.tensor.detach()))
        return started

    def begin_backward(self, sync: bool) -> None:
        super().begin_backward(sync)
        for started, _ in self.parts:
            started.set_gradient_accumulation_boundary(True)
            started.optimizer._coalesce_grad_reduction = not self.in_order  # its hooks then leave gradients alone

    def reduce(self, arrived: set[int]) -> None:
        for started, infos in self.parts:
            zero = started.optimizer
            zero.setup_buckets()
            if not self.in_order:  # ranks may have got gradients in different orders, so all are reduced now
                self.fill_missing(infos)
                for info in infos:
                    zero.reduce_ready_partitions_and_remove_grads(info.tensor, 0)
            zero.overlapping_partition_gradients_reduce_epilogue()
            mine = dict(zip(map(id, zero.params_in_partition[0]), zero.all_grad_tensors.pop(0), strict=True))
            zero.averaged_gradients.clear()
            for info in infos:
                if not self.in_order or info.index in arrived:
                    gradient = mine.get(id(info.tensor))
                    self.collect(info, gradient if gradient is None else info.grad_spec.select(gradient))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        yield
        for started, _ in self.parts:
            started.optimizer.update_lp_params()
