"""Starts FSDP's collectives where it would not by itself.

`fsdp.py` defines the terms.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from shardwright._compat.fsdp import Parameter, ParameterGroup, _require_use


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


def gather_only(group: ParameterGroup, params: list[Parameter], wait: Callable[[], None]) -> None:
    """Unshards a group whose other parameters have kept their memory. `wait` is FSDP's own `wait_for_unshard`."""
    inner = group._group
    if not params:
        inner._to_unsharded()
        return
    everything, chosen = inner.fsdp_params, [param._param for param in params]
    inner.fsdp_params = chosen
    try:
        FSDPParamGroup.unshard(inner)
        wait()
    finally:
        inner.fsdp_params, inner._all_gather_result = everything, None
    for param in everything:
        if param not in chosen:
            param.to_unsharded()


def reduce_and_wait(group: ParameterGroup) -> None:
    """Reduces the gradients that the group has been given, with no end of a backward pass to wait for them."""
    with out_of_turn(group) as reduce:
        reduce()
        group._group._wait_for_post_backward()
        reduce()  # with nothing left to reduce, it frees the buffer of the last reduction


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
    _require_use(FSDPParamGroup.post_backward, "accumulate_unsharded_grad_if_needed", "_wait_for_post_backward")
    _require_use(FSDPParamGroup.unshard, "fsdp_params", "_all_gather_result")
    _require_use(FSDPParamGroup.wait_for_unshard, "fsdp_params", "_to_unsharded")
    _require_use(FSDPParamGroup._to_unsharded, "fsdp_params", "to_unsharded")
    _require_use(FSDPState._pre_backward, "pre_backward", "_register_root_post_backward_final_callback")
