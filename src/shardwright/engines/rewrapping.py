"""Refuses to train a prepared model inside another `DistributedDataParallel`, which the stock Trainer would build.

The two reducers would overwrite each other's gradients. Around whole weights such a wrapper is harmless until a
backward pass goes through it.
"""

import functools
from typing import Any, NoReturn

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shardwright.engines.boundary import engine_of
from shardwright.engines.replica import Replica
from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in


@functools.cache
def guard_other_wrappers() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or isinstance(parent, Replica) or child is None:
        return
    engine = engine_of(child)
    if engine is None or engine.mesh.job.size == 1:
        return
    if engine.capabilities.shards_params:  # DDP is about to send rank 0's shards to all
        _refuse()
    parent.register_forward_hook(_refuse_backward)


def _refuse_backward(_wrapper: nn.Module, _args: Any, output: Any) -> None:
    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(_refuse)


def _refuse(*_: Any) -> NoReturn:
    raise ShardwrightError(
        "a prepared model was wrapped in DistributedDataParallel, as the stock Trainer and Accelerator do. Its "
        "gradients would be reduced twice, and come out wrong.",
        "Use sw.trainer(Trainer) or sw.Accelerator in their place. In a loop of your own, remove the wrapper.",
    )
