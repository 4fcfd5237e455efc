"""The engines. Each is one module behind the protocol in `base.py`, and is imported only when it is used."""

import importlib
import importlib.util
from dataclasses import replace

import torch

from shardwright.distributed.sharding import DimShard, FlatShard, Owned
from shardwright.engines.base import Engine
from shardwright.errors import ShardwrightError
from shardwright.planning.capabilities import Capabilities

_FIND_UNUSED, _COMM_HOOK, _SHARD_SIZE, _RESHARD = "find_unused", "comm_hook", "shard_size", "reshard"
_OFFLOAD_OPTIMIZER, _OFFLOAD_ALL = "offload='optimizer'", "offload='all'"
_SHARED_BATCHES = ("context_parallel", "tensor_parallel")

SINGLE = Capabilities(
    engine="single", one_process=True, sparse_gradients=True, supported_options=frozenset({_FIND_UNUSED})
)
DDP = Capabilities(engine="ddp", sparse_gradients=True, supported_options=frozenset({_FIND_UNUSED, _COMM_HOOK}))
_FSDP = Capabilities(
    engine="fsdp",
    param_sharding=DimShard,
    optim_sharding=DimShard,
    shards_gradients=True,
    gathers_by_block=True,
    supported_options=frozenset(
        {_FIND_UNUSED, _OFFLOAD_OPTIMIZER, _OFFLOAD_ALL, _SHARD_SIZE, _RESHARD, *_SHARED_BATCHES}
    ),
)
_FAIRSCALE_1 = Capabilities(
    engine="fairscale",
    stage=1,
    package="fairscale",
    optim_sharding=Owned,
    supported_options=frozenset({_FIND_UNUSED, _COMM_HOOK}),
)
_FAIRSCALE_2 = replace(_FAIRSCALE_1, stage=2, shards_gradients=True, supported_options=frozenset({_FIND_UNUSED}))
_ZERO_1 = Capabilities(
    engine="deepspeed",
    stage=1,
    package="deepspeed",
    optim_sharding=FlatShard,
    gradient_dtypes=frozenset({torch.float32, torch.bfloat16, torch.float16}),
    supported_options=frozenset({_FIND_UNUSED, _OFFLOAD_OPTIMIZER}),
)
_ZERO_2 = replace(_ZERO_1, stage=2, shards_gradients=True)
_ZERO_3 = replace(
    _ZERO_2,
    stage=3,
    param_sharding=FlatShard,
    follows_changes=False,
    repeats_backward=False,
    supported_options=frozenset({_OFFLOAD_OPTIMIZER, _OFFLOAD_ALL}),
)

# In the order that `engine="auto"` prefers them. An engine's default stage comes first.
_CLASSES = {
    SINGLE: "single.Single",
    DDP: "ddp.Ddp",
    _FSDP: "fsdp.Fsdp",
    _FAIRSCALE_2: "fairscale.ShardedGradients",
    _FAIRSCALE_1: "fairscale.ShardedState",
    _ZERO_2: "deepspeed.zero12.Zero12",
    _ZERO_1: "deepspeed.zero12.Zero12",
    _ZERO_3: "deepspeed.zero3.Zero3",
}
ENGINES = tuple(_CLASSES)


def engine_class(capabilities: Capabilities) -> type[Engine]:
    if capabilities.package and importlib.util.find_spec(capabilities.package) is None:
        raise ShardwrightError(
            f"engine={capabilities.engine!r} needs the package {capabilities.package}, which is not installed.",
            f"pip install 'shardwright[{capabilities.package}]'",
        )
    module, _, name = _CLASSES[capabilities].rpartition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
