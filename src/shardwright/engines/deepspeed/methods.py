"""Runs a method of a model under ZeRO-3, which gathers parameters in forward hooks.

The root's hooks gather what the method reads, also for its backward, but they communicate. So they wait for the
method's *first use* of the model: the call of a submodule, or the read of a parameter that is not gathered. A method
that makes none may run on one rank alone.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shardwright._compat.module_calls import run_forward_hooks, run_forward_pre_hooks
from shardwright._compat.modules import TensorTable, parameter_table, replace_parameter_table
from shardwright.engines.base import Engine


class MethodCall:
    """One call of a method."""

    def __init__(self, engine: Engine, args: Any, kwargs: Any, before_gathering: Callable[[], None]) -> None:
        self.engine, self.args, self.kwargs = engine, args, kwargs
        self.before_gathering = before_gathering
        self.with_grad = torch.is_grad_enabled()
        self.has_used_model = False
        self.tripwires = ExitStack()

    def run(self, method: Callable[..., Any]) -> Any:
        with self.tripwires:
            self._set_tripwires()
            output = method(*self.args, **self.kwargs)
        if self.has_used_model:
            output = run_forward_hooks(self.engine.module, self.args, self.kwargs, output)
        return output

    def _set_tripwires(self) -> None:
        modules = set(self.engine.contents.modules.values())

        def before_any_module(module: nn.Module, _args: Any) -> None:
            if module in modules:
                self.note_use()

        self.tripwires.enter_context(register_module_forward_pre_hook(before_any_module))
        for module in modules:
            if table := parameter_table(module):
                replace_parameter_table(module, _TripwireTable(table, self.note_use))
                self.tripwires.callback(replace_parameter_table, module, table)

    def note_use(self) -> None:
        if self.has_used_model:
            return
        self.has_used_model = True
        self.tripwires.close()
        self.before_gathering()
        with torch.inference_mode(False), torch.set_grad_enabled(self.with_grad):
            run_forward_pre_hooks(self.engine.module, self.args, self.kwargs)


class _TripwireTable(MutableMapping[str, torch.Tensor | None]):
    """Stands in front of a module's parameters, and calls back before an empty one is read as an attribute."""

    def __init__(self, table: TensorTable, callback: Callable[[], None]) -> None:
        self.table, self.callback = table, callback

    def __getitem__(self, name: str) -> torch.Tensor | None:
        param = self.table.get(name)
        if param is not None and not param.numel():
            self.callback()
            return self.table[name]
        if name not in self.table:
            raise KeyError(name)
        return param

    def __setitem__(self, name: str, param: torch.Tensor | None) -> None:
        self.table[name] = param

    def __delitem__(self, name: str) -> None:
        del self.table[name]

    def __contains__(self, name: object) -> bool:
        return name in self.table

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)

    # `parameters()` and `state_dict()` go through these, and gather nothing.

    def get(self, name: str, default: Any = None) -> Any:
        return self.table.get(name, default)

    def items(self) -> Any:
        return self.table.items()

    def values(self) -> Any:
        return self.table.values()
