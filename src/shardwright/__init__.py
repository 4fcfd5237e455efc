"""One line between a PyTorch training script and DDP, FSDP, DeepSpeed or fairscale."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from shardwright.errors import ShardwrightError

try:
    from shardwright.checkpoint.state import state_dict
    from shardwright.normalization.wrappers import device_of, unwrap
    from shardwright.options import Options
    from shardwright.prepare import explain, normalize, prepare
    from shardwright.runtime.collect import gather, mean
    from shardwright.runtime.rng import seed
    from shardwright.runtime.world import world
    from shardwright.training.clipping import clip_grad_norm_
    from shardwright.training.ema import EMA
    from shardwright.training.scaler import backward
except Exception:
    if "doctor" not in sys.argv[1:2]:  # it must run where torch does not import
        raise

if TYPE_CHECKING:
    from shardwright.accelerator import Accelerator
    from shardwright.checkpoint.export import export
    from shardwright.checkpoint.load import load
    from shardwright.checkpoint.save import save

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
    "unwrap",
    "world",
]

# These import accelerate or torch's distributed checkpoint, which take as long again as torch.
_LATER = {
    "Accelerator": "accelerator",
    "export": "checkpoint.export",
    "load": "checkpoint.load",
    "save": "checkpoint.save",
}


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATER[name]}"), name)


def __dir__() -> list[str]:
    return __all__
