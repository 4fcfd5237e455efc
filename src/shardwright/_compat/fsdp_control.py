"""Starts FSDP's collectives where it would not by itself.

`fsdp.py` defines the terms.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from shardwright._compat.fsdp import ParameterGroup, _require_use


def join_all_gather(group: ParameterGroup) -> None:
    """Takes part in an all-gather that only other ranks need. The group is then as gathered as it was."""
    inner = group._group
    inner.wait_for_unshard()  # of a prefetch
    was_unsharded = inner.is_unsharded
    inner._to_sharded()
    FSDPParamGroup.unshard(inner)
    inner.wait_for_unshard()
    if not was_unsharded:
        inner._to_sharded()


@contextmanager
def out_of_turn(group: ParameterGroup) -> Iterator[Callable[[], None]]:
    """Yields FSDP's reduction of the group, which inside the block neither frees it nor ends its backward."""
    inner = group._group
    state, reshards = inner._training_state, inner.reshard_after_backward
    inner.reshard_after_backward = False
    try:
        yield lambda: FSDPParamGroup.post_backward(inner)
    finally:
        inner._training_state, inner.reshard_after_backward = state, reshards


def begin_backward_of(module: nn.Module) -> None:
    """Does what FSDP does when a gradient reaches the module's output: gathers it, and sees that it is reduced."""
    module._get_fsdp_state()._pre_backward(None)  # type: ignore[operator]


def check() -> None:
    _require_use(FSDPParamGroup.post_backward, "reshard_after_backward", "_training_state")
    _require_use(FSDPState._pre_backward, "pre_backward", "_register_root_post_backward_final_callback")
