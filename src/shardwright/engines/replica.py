"""What `prepare` returns for a model under DDP."""

import copy
import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwright._compat.ddp import Wrapper
from shardwright._compat.modules import TABLES


class Replica(Wrapper):
    """A `DistributedDataParallel` that shows the user's module: its attributes, methods, children and keys."""

    def stand_for(self, module: nn.Module) -> None:
        """Shares the module's tables, so that `module.` is in no name and what is registered here lands there."""
        vars(self).update({name: vars(module)[name] for name in TABLES}, module=module, stands_in=True)
        del vars(self)["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "stands_in" not in vars(self):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "stands_in" in vars(self) and name not in vars(self) and name != "module":
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.module[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.module[key]

    def __iter__(self) -> Any:
        return iter(self.module)

    def __len__(self) -> int:
        return len(self.module)

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, memo: Any) -> nn.Module:
        return copy.deepcopy(self.module, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.module], 0)  # the module alone, without a process group

    def no_sync(self) -> Any:
        return self.module.no_sync()

    def compile(self, *args: Any, **kwargs: Any) -> None:
        self.module.compile(*args, **kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if not hasattr(self.module, "module") and all(key.startswith("module.") for key in state_dict):
            state_dict = {key.removeprefix("module."): value for key, value in state_dict.items()}
        return self.module.load_state_dict(state_dict, strict, assign)

    def train(self, mode: bool = True) -> "Replica":
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "Replica":
        self.module.apply(fn)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_buffers(*args, **kwargs)
