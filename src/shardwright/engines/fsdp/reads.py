"""Lets the model's code read any parameter as a plain tensor, also outside the forward of the block that holds it.

A parent may read a block's parameter, and a method those of the root. FSDP would leave a DTensor there.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright._compat.autograd import in_backward
from shardwright._compat.module_calls import in_module_call, innermost_call
from shardwright._compat.modules import parameter_table, replace_parameter_table
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.fsdp.edits import Edits
from shardwright.engines.fsdp.groups import Group, Member
from shardwright.engines.fsdp.parts import joined
from shardwright.planning.dtypes import HALVES, is_always_autocast
from shardwright.planning.plan import ModelPlan

Reader = Callable[[torch.Tensor], torch.Tensor]  # from the registered parameter to what the attribute gives


class Reads:
    """Answers the reads of one model's parameter attributes."""

    def __init__(
        self,
        engine: Engine,
        model: ModelPlan,
        groups: list[Group],
        replicated: dict[ParamInfo, torch.Tensor],
        edits: Edits,
    ) -> None:
        self.in_model_call = False
        self.edits, self.root = edits, edits.root
        self.fsdp_reads = False
        compiles = engine.options.compile
        narrowed_for_compiler: dict[nn.Module, list[str]] = {}
        for group in groups:
            for member in group.members:
                info = member.info
                narrowed = is_always_autocast(info, model.compute)
                member.managed.gather_in(model.compute.dtype if narrowed else None)
                member.managed.wrap_lookup(self._for_fsdp)
                if any(type(owner).__setattr__ is not nn.Module.__setattr__ for owner, _ in info.owners):
                    member.managed.wrap_registration(self._for_fsdp)
                if not (compiles and (info.block or not model.blocks)):  # the compiler must see a plain dict
                    _install(info, partial(self._read, group, member, narrowed))
                elif narrowed:
                    for owner, name in info.owners:
                        narrowed_for_compiler.setdefault(owner, []).append(name)
        for owner, names in narrowed_for_compiler.items():
            kind: type = type(owner)
            owner.__class__ = _widening_class(kind, tuple(names), engine.mesh.device.type)
        for info, plain in replicated.items():
            _install(info, _ReplicatedReader(plain, self._is_for_model))
        if self.root is not None:
            self.root.managed.wrap_wait_for_unshard(self._wait_for_root)

    def register_root(self, unsharded: bool) -> None:
        """Chooses which of the root's parameters the modules hold while it is gathered.

        It stays gathered from a forward pass to its backward, but the loop must find the sharded ones there.
        """
        if self.root is not None and self.root.managed.is_unsharded():
            for info, param in (self.root.unsharded | self.root.views).items():
                for owner, name in info.owners:
                    table = parameter_table(owner)
                    if dict.get(table, name) is (info.tensor if unsharded else param):
                        table[name] = param if unsharded else info.tensor

    def _wait_for_root(self, wait: Callable[[], None]) -> None:
        wait()
        assert self.root is not None
        self.register_root(unsharded=self.in_model_call or self.root.managed.is_in_use())

    def _is_for_model(self) -> bool:
        """Returns whether it is the model's code that reads a parameter, and not the training loop."""
        return self.in_model_call or torch.compiler.is_compiling() or in_backward() or in_module_call()

    def _for_fsdp(self, action: Callable[[], None]) -> None:
        """FSDP must read what is registered. So must a `__setattr__` that it calls, such as an RNN's."""
        self.fsdp_reads = True
        try:
            action()
        finally:
            self.fsdp_reads = False

    def _read(self, group: Group, member: Member, narrowed: bool, value: torch.Tensor) -> torch.Tensor:
        if self.fsdp_reads:
            return value
        sharded = member.managed.sharded
        if value is sharded or not group.managed.is_in_use():
            if not self._is_for_model():
                return sharded
            return self._read_outside_block(group, member.info, narrowed)
        if narrowed and not torch.is_autocast_enabled(group.managed.device.type):
            return value.to(member.info.dtype)
        return value

    @torch.compiler.disable
    def _read_outside_block(self, group: Group, info: ParamInfo, narrowed: bool) -> torch.Tensor:
        self.edits.before_read(group, info)
        with_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(with_grad):  # an inference tensor counts no edits
            value = _gather(group, info, with_grad)
            if narrowed and not torch.is_autocast_enabled(group.managed.device.type):
                value = value.to(info.dtype)
        self.edits.watch_copy(group, info, value)
        return value


def _gather(group: Group, info: ParamInfo, with_grad: bool) -> torch.Tensor:
    """Returns the full parameter. A block is resharded at once, and the root stays gathered as after its forward."""
    if not (group.is_root and group.managed.is_unsharded()):
        group.managed.unshard()
    value: torch.Tensor = group.unsharded[info]
    if isinstance(value, DTensor) and not any(owner is innermost_call() for owner, _ in info.owners):
        value = joined(value, info)  # only a split layer's own forward computes with a part
    elif with_grad or not group.is_root:
        value = value.clone()  # nothing would gather it again for the backward
    if not group.is_root:
        group.managed.reshard()
    return value


@cache
def _widening_class(kind: type[nn.Module], names: tuple[str, ...], device_type: str) -> type[nn.Module]:
    """Returns a subclass that gives these 16-bit parameters in fp32 where autocast is off, as `Reads` does.

    The compiler traces a module's `__getattr__`, but not the `__getitem__` of its table.
    """

    def read(module: nn.Module, name: str) -> Any:
        value: Any = kind.__getattr__(module, name)
        if name in names and value is not None and value.dtype in HALVES and not torch.is_autocast_enabled(device_type):
            return value.float()
        return value

    return type(kind.__name__, (kind,), {"__getattr__": read, "__module__": kind.__module__})


class _ReplicatedReader:
    """Gives the model the plain tensor behind a replicated DTensor. Freezing either of the two freezes both."""

    def __init__(self, plain: torch.Tensor, is_for_model: Callable[[], bool]) -> None:
        self.plain, self.requires_grad, self.is_for_model = plain, plain.requires_grad, is_for_model

    def __call__(self, registered: torch.Tensor) -> torch.Tensor:
        if self.plain.requires_grad != registered.requires_grad:
            self.requires_grad = not self.requires_grad
            self.plain.requires_grad_(self.requires_grad)
            registered.requires_grad_(self.requires_grad)
        return self.plain if self.is_for_model() else registered


class _GatheringParameterTable(dict[str, Any]):
    """A module's parameters. `parameters()` yields what is registered, and an attribute goes through its reader."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.readers: dict[str, Reader] = {}

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        reader = self.readers.get(name)
        return value if reader is None else reader(value)


def _install(info: ParamInfo, reader: Reader) -> None:
    for owner, name in info.owners:
        table = parameter_table(owner)
        if not isinstance(table, _GatheringParameterTable):
            table = _GatheringParameterTable(table)
            replace_parameter_table(owner, table)
        table.readers[name] = reader


def wrap_reader(info: ParamInfo, after: Reader) -> None:
    """Passes what the parameter's reader gives, if it has one, through `after`."""
    for owner, name in info.owners:
        table = parameter_table(owner)
        if isinstance(table, _GatheringParameterTable) and name in table.readers:
            table.readers[name] = partial(lambda read, value: after(read(value)), table.readers[name])
