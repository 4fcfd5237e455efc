"""Starts FSDP's collectives where it would not by itself, and hears of an all-gather before it starts.

`fsdp.py` defines the terms.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from shardwright._compat.fsdp import ParameterGroup, _require_use


class _Announcing(FSDPParamGroup):
    """A class, since `ParameterGroup.before_unshard` sets and deletes the method on the instance."""

    before_all_gather: Callable[[], None]

    def unshard(self, *args: Any, **kwargs: Any) -> None:
        if self._all_gather_result is None and not self.is_unsharded:
            self.before_all_gather()
        super().unshard(*args, **kwargs)


def before_all_gather(group: ParameterGroup, callback: Callable[[], None]) -> None:
    """Calls back before each all-gather that FSDP starts for the group, prefetches included."""
    group._group.__class__ = _Announcing
    group._group.before_all_gather = callback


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
    _require_use(FSDPParamGroup.unshard, "_all_gather_result", "is_unsharded")
    _require_use(FSDPParamGroup._prefetch_unshard, "unshard")
    _require_use(FSDPParamGroup.post_backward, "reshard_after_backward", "_training_state")
    _require_use(FSDPState._pre_backward, "pre_backward", "_register_root_post_backward_final_callback")
