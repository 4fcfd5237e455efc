"""The optimizer classes whose source we know. A trial of a few steps cannot vouch for any other.

- An *elementwise* class steps each element by itself, so it is right on any shard.
- A *per-tensor* class steps each tensor by itself, and keeps nothing from call to call but that tensor's state. So one
  step may be divided among several calls of `step()`.
"""

import inspect
from typing import Literal

from torch.optim import Optimizer

from shardwright.subclassing import own_class

Known = Literal["elementwise", "per-tensor", "unknown"]

_ELEMENTWISE = {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
_PER_TENSOR = {("torch", "Adafactor"), ("torch", "Muon"), ("transformers", "Adafactor")}
_PER_TENSOR_PACKAGES = {"bitsandbytes", "galore_torch"}
_OUTSIDE_THE_STEP = {"add_param_group", "load_state_dict", "state_dict", "zero_grad"}


def known_as(optimizer: Optimizer) -> Known:
    """Returns what is known of the optimizer's class, or of a base class whose stepping it leaves as it is."""
    kind = own_class(optimizer)
    for base in kind.__mro__:
        package, name = base.__module__.partition(".")[0], base.__name__
        if package == "torch" and name in _ELEMENTWISE:
            return "elementwise" if _steps_like(kind, base) else "unknown"
        if (package, name) in _PER_TENSOR or package in _PER_TENSOR_PACKAGES:
            return "per-tensor" if _steps_like(kind, base) else "unknown"
    return "unknown"


def _steps_like(kind: type, base: type) -> bool:
    """Whether the class overrides no method that the base's step could call."""
    if kind is base:
        return True
    for name, method in inspect.getmembers(base, inspect.isfunction):
        if name.startswith("__") or name in _OUTSIDE_THE_STEP:
            continue
        # torch wraps each class's `step` in its hooks.
        if inspect.unwrap(getattr(kind, name)) is not inspect.unwrap(method):
            return False
    return True
