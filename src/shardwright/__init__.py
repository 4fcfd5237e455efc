"""One line between a PyTorch training script and DDP, FSDP, DeepSpeed or fairscale."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shardwright.errors import ShardwrightError

if TYPE_CHECKING:
    from shardwright.accelerator import Accelerator
    from shardwright.checkpoint.export import export
    from shardwright.checkpoint.load import load
    from shardwright.checkpoint.save import save
    from shardwright.checkpoint.state import state_dict
    from shardwright.normalization.wrappers import device_of, unwrap
    from shardwright.options import Options
    from shardwright.prepare import explain, normalize, prepare
    from shardwright.runtime.collect import gather, mean
    from shardwright.runtime.rng import seed
    from shardwright.runtime.world import world
    from shardwright.step.loss import backward
    from shardwright.training.clipping import clip_grad_norm_
    from shardwright.training.ema import EMA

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

# Each is imported on first use: some take as long again as torch, and `doctor` must run where torch does not.
_HOMES = {
    "accelerator": ("Accelerator",),
    "checkpoint.export": ("export",),
    "checkpoint.load": ("load",),
    "checkpoint.save": ("save",),
    "checkpoint.state": ("state_dict",),
    "normalization.wrappers": ("device_of", "unwrap"),
    "options": ("Options",),
    "prepare": ("explain", "normalize", "prepare"),
    "runtime.collect": ("gather", "mean"),
    "runtime.rng": ("seed",),
    "runtime.world": ("world",),
    "training.clipping": ("clip_grad_norm_",),
    "training.ema": ("EMA",),
    "step.loss": ("backward",),
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return vars(self).setdefault(name, getattr(importlib.import_module(f"{__name__}.{home}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in __all__ and isinstance(value, ModuleType)):  # the module `prepare` would hide the function
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Package
