"""fairscale's `OSS` and `ShardedDataParallel`, driven without their `step` and `forward`.

That lets the user's own optimizer take the step, and a model train through any of its methods.
"""

from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.nn.misc import ParamBucket
from fairscale.optim import OSS
from torch import nn

from shardwright._compat.patching import patched
from shardwright._compat.probes import require, require_attributes

_stock_add_param = ParamBucket.add_param


def _add_param(bucket: Any, param: torch.Tensor) -> None:
    """Spares fairscale its search of a list for each parameter, which only looks for one that is given twice."""
    _stock_add_param(bucket, param)
    bucket._param_ids.clear()


class Sharder:
    """Gives each parameter an owner, and moves each owner's parameters into one buffer. They must share a dtype."""

    def __init__(self, params: list[torch.Tensor], group: dist.ProcessGroup) -> None:
        with patched(ParamBucket, add_param=_add_param):
            self._oss = OSS(params, torch.optim.SGD, group, lr=0.0)  # which never steps

    def owner_of(self, param: torch.Tensor) -> int:
        """Returns a rank of the group."""
        return self._oss._param_to_rank[param]

    def broadcast(self) -> None:
        """Gives all ranks each owner's values."""
        self._oss._broadcast_params()


class Reducer:
    """Leaves the mean of each gradient in `.grad` on its owner, and None on the other ranks.

    With `as_they_come` a gradient is sent when autograd gives it. Without, `finish` sends all, so each must exist.
    """

    def __init__(
        self, params: list[torch.Tensor], sharders: list[Sharder], group: dist.ProcessGroup, as_they_come: bool
    ) -> None:
        self._as_they_come = as_they_come
        self._wrapper = ShardedDataParallel(
            nn.ParameterList(params),
            [sharder._oss for sharder in sharders],
            group,
            broadcast_buffers=False,
            sync_models_at_startup=False,
            reduce_buffer_size=0,  # its buckets lose gradients that are set to None
            auto_refresh_trainable=False,
        )
        with patched(ParamBucket, add_param=_add_param):
            self._wrapper.refresh_trainable()  # which also moves the parameters to new buffers

    def begin(self) -> None:
        """Starts a backward pass, before its first gradient."""
        self._wrapper._clear_counters()
        self._wrapper._should_accumulate_grads = not self._as_they_come

    def finish(self) -> None:
        """Completes the reduction, inside the backward pass."""
        wrapper = self._wrapper
        if not self._as_they_come:
            wrapper._should_accumulate_grads = False
            for reduce in wrapper._manual_reduce:
                reduce()
        wrapper._consume_work_handles()


def check() -> None:
    require_attributes(OSS, "_param_to_rank", "_broadcast_params")
    require_attributes(ShardedDataParallel, "_clear_counters", "_consume_work_handles")
    assigned = ShardedDataParallel.__init__.__code__.co_names
    require({"_should_accumulate_grads", "_manual_reduce"} <= set(assigned), "ShardedDataParallel has these fields")
    bucket, param = ParamBucket(2, torch.float32, torch.device("cpu")), torch.ones(2, dtype=torch.float32, device="cpu")
    _add_param(bucket, param)
    require(param.data_ptr() == bucket.buffer.data_ptr() and param.all(), "a bucket takes a parameter's values in")
