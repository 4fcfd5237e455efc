"""The engines. Each is one module behind the protocol in `base.py`, and is imported only when it is used."""

import importlib
import importlib.util

from shardwright.engines.base import Engine
from shardwright.errors import ShardwrightError
from shardwright.planning.traits import Traits

_UNUSED, _OFFLOAD = frozenset({"find_unused"}), frozenset({"offload='optimizer'"})
_ALL = frozenset({"offload='all'"})

# In the order that `engine="auto"` prefers them. An engine's default stage comes first.
_CLASSES = {
    Traits("single", honours=_UNUSED, one_process=True, sparse=True): "single.Single",
    Traits("ddp", honours=_UNUSED | {"comm_hook"}, sparse=True): "ddp.Ddp",
    Traits("fsdp", None, "rows", True, "rows", _UNUSED | _OFFLOAD | _ALL | {"shard_size"}): "fsdp.Fsdp",
    Traits("fairscale", 2, None, True, "whole", _UNUSED, package="fairscale"): "fairscale.ShardedGradients",
    Traits(
        "fairscale", 1, None, False, "whole", _UNUSED | {"comm_hook"}, package="fairscale"
    ): "fairscale.ShardedState",
    Traits("deepspeed", 2, None, True, "flat", _UNUSED | _OFFLOAD, package="deepspeed"): "deepspeed.zero12.Zero12",
    Traits("deepspeed", 1, None, False, "flat", _UNUSED | _OFFLOAD, package="deepspeed"): "deepspeed.zero12.Zero12",
    Traits("deepspeed", 3, "flat", True, "flat", _OFFLOAD | _ALL, package="deepspeed"): "deepspeed.zero3.Zero3",
}
ENGINES = tuple(_CLASSES)


def engine_class(traits: Traits) -> type[Engine]:
    if traits.package and importlib.util.find_spec(traits.package) is None:
        raise ShardwrightError(
            f"engine={traits.engine!r} needs the package {traits.package}, which is not installed.",
            f"pip install 'shardwright[{traits.package}]'",
        )
    module, _, name = _CLASSES[traits].rpartition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def replicating() -> Traits:
    """The engine that keeps everything whole, on any number of ranks."""
    return ENGINES[1]
