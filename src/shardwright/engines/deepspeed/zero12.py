"""ZeRO 1 and 2: whole weights in one flat buffer, of which each rank steps a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import nn

from shardwright.engines.base import patched
from shardwright.engines.deepspeed.start import Zero, config_for, initialize, starting
from shardwright.engines.weights import Weight
from shardwright.normalization.place import Staged
from shardwright.planning.plan import ModelPlan


class Zero12(Zero):
    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.parts: list[tuple[Any, list[Weight]]] = []  # DeepSpeed reduces one dtype, so each has an engine
        self.defers_reduction = not self.traits.shards_gradients
        for dtype in dict.fromkeys(weight.dtype for weight in self.trained):
            weights = [weight for weight in self.trained if weight.dtype == dtype]
            self.parts.append((self.partition(weights), weights))
        self.note_views()
        self.start(in_order=self.traits.shards_gradients and not self.options.find_unused)

    def partition(self, weights: list[Weight]) -> Any:
        with starting(self) as deepspeed:
            kind = import_module("deepspeed.runtime.zero.stage_1_and_2").DeepSpeedZeroOptimizer
            links = ("_link_all_hp_params", "_enable_universal_checkpoint", "_create_param_mapping")
            with patched(kind, **dict.fromkeys((*links, "initialize_optimizer_states"), lambda _: None)):
                holder = nn.ParameterList(weight.param for weight in weights)
                started = initialize(deepspeed, self, holder, weights, config_for(self, weights))
        zero = started.optimizer
        mine = zero.parallel_partitioned_bit16_groups[0][self.here.rank]
        zero.single_partition_of_fp32_groups[0].data = mine  # the weights are their own masters
        for weight in weights:
            offset = mine.storage_offset() - weight.param.storage_offset()
            start, stop = (min(max(edge, 0), weight.shape.numel()) for edge in (offset, offset + len(mine)))
            self.own(weight, (start, stop), weight.param.detach().view(-1)[start:stop])
        return started

    def begin_backward(self, sync: bool) -> None:
        super().begin_backward(sync)
        for started, _ in self.parts:
            started.set_gradient_accumulation_boundary(True)
            started.optimizer._coalesce_grad_reduction = not self.in_order  # its hooks then leave gradients alone

    def reduce(self, arrived: set[int]) -> None:
        for started, weights in self.parts:
            zero = started.optimizer
            zero.setup_buckets()
            if not self.in_order:  # ranks may have got gradients in different orders, so all are reduced now
                self.fill_missing(weights)
                for weight in weights:
                    zero.reduce_ready_partitions_and_remove_grads(weight.param, 0)
            zero.overlapping_partition_gradients_reduce_epilogue()
            mine = dict(zip(map(id, zero.params_in_partition[0]), zero.all_grad_tensors.pop(0), strict=True))
            zero.averaged_gradients.clear()
            for weight in weights:
                if not self.in_order or weight.index in arrived:
                    gradient = mine.get(id(weight.param))
                    self.collect(
                        weight, gradient if gradient is None else gradient.view(-1)[slice(*weight.operand_span)]
                    )

    @contextmanager
    def stepping(self) -> Iterator[None]:
        yield
        for started, _ in self.parts:
            started.optimizer.update_lp_params()
