"""The reduction and the all-gather of DeepSpeed's ZeRO 1 and 2, without its step, master weights or optimizer state."""

from importlib import import_module

import torch
import torch.distributed as dist
from torch import nn

from shardwright._compat.deepspeed import (
    Config,
    do_nothing,
    import_for_checks,
    initialize,
    require_names,
)
from shardwright._compat.patching import patched
from shardwright._compat.probes import require_attributes

_MODULE = "deepspeed.runtime.zero.stage_1_and_2"
# These make optimizer state, and links from parameters to master weights for DeepSpeed's checkpoints.
_SKIPPED = (
    "initialize_optimizer_states",
    "_link_all_hp_params",
    "_enable_universal_checkpoint",
    "_create_param_mapping",
)


class FlatBuffer:
    """Moves parameters of one dtype into one buffer, of which each rank has an equal partition to step.

    With `as_they_come`, which needs stage 2, a gradient is reduced when autograd gives it. Without, `.grad` is left
    alone until `reduce`, when each parameter must have one. Build it inside `starting`.
    """

    def __init__(self, params: list[torch.Tensor], config: Config, as_they_come: bool) -> None:
        stage = import_module(_MODULE)
        self._params, self._as_they_come = params, as_they_come
        with patched(stage.DeepSpeedZeroOptimizer, **dict.fromkeys(_SKIPPED, do_nothing)):
            self._engine = initialize(nn.ParameterList(params), params, config)
        self._engine.set_gradient_accumulation_boundary(True)  # stage 1 reduces only there
        self._zero = zero = self._engine.optimizer
        if not as_they_come:
            for handle in zero._grad_acc_hooks:
                handle.remove()
        self.group: dist.ProcessGroup = self._engine.seq_data_parallel_group
        partitions = zero.parallel_partitioned_bit16_groups[0]
        zero.single_partition_of_fp32_groups[0].data = partitions[dist.get_rank(self.group)]  # frees the master weights
        self.partition_numel = len(partitions[0])
        self._start: int = partitions[0].storage_offset()

    def offset_of(self, param: torch.Tensor) -> int:
        """Returns the index in the buffer of the parameter's first element."""
        return int(param.storage_offset()) - self._start

    def reduce(self) -> list[torch.Tensor | None]:
        """Completes the reduction, clears `.grad`, and returns a gradient for each parameter.

        It is None outside this rank's partition. Otherwise it has the full shape, and is the mean inside the partition.
        """
        zero = self._zero
        zero.setup_buckets()
        if not self._as_they_come:
            for param in self._params:
                zero.reduce_ready_partitions_and_remove_grads(param, 0)
        zero.overlapping_partition_gradients_reduce_epilogue()
        # Taken out of its tables, or it would add the next pass's gradients to them.
        gradients = dict(zip(map(id, zero.params_in_partition[0]), zero.all_grad_tensors.pop(0), strict=True))
        zero.averaged_gradients.clear()
        return [gradients.get(id(param)) for param in self._params]

    def all_gather(self) -> None:
        """Gives all ranks each rank's partition."""
        self._zero.update_lp_params()


def check() -> None:
    import_for_checks()
    zero = import_module(_MODULE).DeepSpeedZeroOptimizer
    require_attributes(zero, "setup_buckets", "reduce_ready_partitions_and_remove_grads")
    require_names(zero.__init__, *_SKIPPED, "_grad_acc_hooks")
    require_names(zero.update_lp_params, "single_partition_of_fp32_groups", "parallel_partitioned_bit16_groups")
    require_names(zero.independent_gradient_partition_epilogue, "all_grad_tensors", "params_in_partition")
