"""Replaces a method of one module, and leaves its class as it is."""

from typing import Any

from torch import nn


class Override:
    """Stands in for one method of one module. Unlike a closure, it follows the module through copies and pickles."""

    stays_when_unsharded = False  # if not, the class's own method takes its place inside `unsharded`

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.earlier = module, name, vars(module).get(name)
        vars(module)[name] = self

    @property
    def __wrapped__(self) -> Any:
        return self.earlier or getattr(type(self.module), self.name).__get__(self.module)

    @property
    def __func__(self) -> Any:
        return getattr(type(self.module), self.name)

    @property
    def __code__(self) -> Any:
        """`module.compile()` refuses a call that has none."""
        return self.__func__.__code__

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def __self__(self) -> nn.Module:
        return self.module
