"""Tells which engine a contender really got, from the objects that its set-up left and not from its settings."""

import gc
import sys

from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def require_engine(name, step, engine):
    """Raises unless the contender's step runs on the engine. It is slow, so call it outside what is timed."""
    if (found := engine_of(step.model)) != engine:
        raise AssertionError(f"{name} was asked for {engine} and got {found}, so its figures would be false")


def engine_of(model):
    params = list(model.parameters())
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        sharded = all(isinstance(param, DTensor) and param.placements[-1].is_shard() for param in params)
        return "fsdp" if sharded else "fsdp on only some parameters"
    found = {f"zero{engine.zero_optimization_stage():d}" for engine in _holders(_loaded("DeepSpeedEngine"), params)}
    if _holders(_loaded("ShardedDataParallel"), params):
        found.add("fairscale")
    if _holders(DistributedDataParallel, params):
        found.add("ddp")
    return " and ".join(sorted(found)) or "single"


def _loaded(name):
    """The optional library's class, or no class if nobody has imported it."""
    module = {"DeepSpeedEngine": "deepspeed", "ShardedDataParallel": "fairscale.nn.data_parallel"}[name]
    return getattr(sys.modules.get(module), name, ())


def _holders(kind, params):
    """The live wrappers of this kind around the parameters. A contender need not hand its wrapper out."""
    wrappers = [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]
    wanted = set(map(id, params))
    return [wrapper for wrapper in wrappers if wanted <= set(map(id, wrapper.parameters()))]
