"""DistributedDataParallel's reducer, driven without DDP's `forward`.

That lets a model train through any of its methods, and lets ranks skip parameters without a search of the graph.
A *position* is a parameter's index in the list that DDP was given.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright._compat.patching import patched
from shardwright._compat.probes import require, require_attributes

_WrapperT = TypeVar("_WrapperT", bound="Wrapper")
_TENSORS_IN_A_TEMPORARY_BUCKET = 256


class Wrapper(DistributedDataParallel):
    """DDP over a list of parameters that are equal on all ranks already. It broadcasts nothing."""

    def __init__(self, params: list[torch.Tensor], device: torch.device, group: dist.ProcessGroup) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        with patched(dist, _compute_bucket_assignment_by_size=_in_small_buckets):
            super().__init__(
                nn.ParameterList(params),
                device_ids=None if device.type == "cpu" else [device.index],
                process_group=group,
                init_sync=False,
                gradient_as_bucket_view=True,
                **no_buffers,
            )

    def _apply(self: _WrapperT, *args: Any, **kwargs: Any) -> _WrapperT:
        """Hands `.to()`, `.half()` and their kind to the module, which may refuse them."""
        self.module._apply(*args, **kwargs)
        return self


_assign_buckets = dist._compute_bucket_assignment_by_size


def _in_small_buckets(*args: Any, **kwargs: Any) -> tuple[list[list[int]], list[int]]:
    """Splits DDP's first buckets, which `Reducer` replaces before any use.

    DDP starts with all tensors in one, and the time to build a bucket grows with the square of its tensors.
    """
    buckets, limits = [], []
    for bucket, limit in zip(*_assign_buckets(*args, **kwargs), strict=True):
        for start in range(0, len(bucket), _TENSORS_IN_A_TEMPORARY_BUCKET):
            buckets.append(bucket[start : start + _TENSORS_IN_A_TEMPORARY_BUCKET])
            limits.append(limit)
    return buckets, limits


class Reducer:
    """Takes over a new wrapper's reducer, which then averages gradients only when it is told to.

    In a backward pass, call `begin()` and then `mark_ready(position)` once for each parameter. A bucket is sent when
    it and all earlier ones are ready, and a parameter without a gradient counts as zeros. The means are in `.grad` when
    the pass ends.
    """

    def __init__(self, wrapper: Wrapper) -> None:
        self._reducer = reducer = wrapper.reducer
        # DDP records the order of gradients, without bound, until its forward rebuilds the buckets from that record.
        # Buckets that are built now, in the order of the positions, also sum in the same order after a resume.
        reducer._push_all_rebuilt_params()
        reducer._rebuild_buckets()
        reducer._remove_autograd_hooks()
        self.mark_ready: Callable[[int], None] = reducer._autograd_hook
        limits = [dist._DEFAULT_FIRST_BUCKET_BYTES, wrapper.bucket_bytes_cap]
        self.buckets: list[list[int]] = _assign_buckets(list(wrapper.module.parameters()), limits)[0]  # of positions

    def begin(self) -> None:
        self._reducer.prepare_for_backward([])


def bucket_of(view: torch.Tensor) -> torch.Tensor:
    """Returns the reducer's own flat tensor, given the view that it has made a parameter's `.grad`."""
    assert view._base is not None
    return view._base


def users_of(tensor: torch.Tensor) -> int:
    """Returns a count that grows by one with each further tensor on the same memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def check() -> None:
    flat = torch.empty(2, device="cpu")
    before, view = users_of(flat), flat[:1]
    require(bucket_of(view) is flat and users_of(flat) == before + 1, "a view knows its base, and is counted")
    names = ("_push_all_rebuilt_params", "_rebuild_buckets", "_remove_autograd_hooks", "_autograd_hook")
    require_attributes(dist.Reducer, "prepare_for_backward", *names)
    require_attributes(dist, "_DEFAULT_FIRST_BUCKET_BYTES")
    require_attributes(nn.Module, "_apply")
    tensors = [torch.empty(1, dtype=torch.float32, device="cpu")] * 4
    require(_assign_buckets(tensors, [4, 12])[0] == [[0], [1, 2, 3]], "DDP fills buckets in order, up to their limits")
