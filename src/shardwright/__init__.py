"""One line between a PyTorch training script and DDP, FSDP, DeepSpeed or fairscale."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwright.errors import ShardwrightError
from shardwright.garbage import without_collections
from shardwright.plugins import guard_accelerate

if TYPE_CHECKING:
    from shardwright.checkpoint.export import export
    from shardwright.checkpoint.load import load
    from shardwright.checkpoint.save import save
    from shardwright.checkpoint.state import state_dict
    from shardwright.distributed.collect import gather, mean
    from shardwright.distributed.rng import seed
    from shardwright.distributed.world import world
    from shardwright.integrations.accelerate import Accelerator
    from shardwright.integrations.transformers import trainer
    from shardwright.options import Options
    from shardwright.pipeline import explain, normalize, prepare
    from shardwright.step.clipping import clip_grad_norm_
    from shardwright.step.ema import EMA
    from shardwright.step.loss import backward
    from shardwright.step.unsharded import unsharded
    from shardwright.transforms.wrappers import device_of, unwrap

__version__ = "0.1.0"
__all__ = [
    "EMA",
    "Accelerator",
    "Options",
    "ShardwrightError",
    "backward",
    "clip_grad_norm_",
    "device_of",
    "explain",
    "export",
    "gather",
    "load",
    "mean",
    "normalize",
    "prepare",
    "save",
    "seed",
    "state_dict",
    "trainer",
    "unsharded",
    "unwrap",
    "world",
]

# Each is imported on first use: some take as long again as torch, and `doctor` must run where torch does not.
_MODULES = {
    "Accelerator": "integrations.accelerate",
    "EMA": "step.ema",
    "Options": "options",
    "backward": "step.loss",
    "clip_grad_norm_": "step.clipping",
    "device_of": "transforms.wrappers",
    "explain": "pipeline",
    "export": "checkpoint.export",
    "gather": "distributed.collect",
    "load": "checkpoint.load",
    "mean": "distributed.collect",
    "normalize": "pipeline",
    "prepare": "pipeline",
    "save": "checkpoint.save",
    "seed": "distributed.rng",
    "state_dict": "checkpoint.state",
    "trainer": "integrations.transformers",
    "unsharded": "step.unsharded",
    "unwrap": "transforms.wrappers",
    "world": "distributed.world",
}

guard_accelerate()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with without_collections():
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return __all__
