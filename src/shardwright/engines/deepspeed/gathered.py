"""A gathered ZeRO-3 parameter is a copy, which DeepSpeed drops. This notices edits to it first.

The loop's edits, as to a small parameter that stays gathered, are written to the shard. Those of a running model are
refused: they often come from a rank's own batch, and no audit can compare weights of which each rank holds a part.
"""

import weakref
from collections.abc import Callable

import torch
from torch import nn

from shardwright._compat.edits import EditWatch
from shardwright._compat.zero3 import Gatherer, is_released, shard_of
from shardwright.engines.base import Engine, ParamInfo, param_info_of
from shardwright.engines.deepspeed.released import Released, keepers


class GatheredCopies:
    """Follows each parameter of one model from gathered to released and back."""

    def __init__(self, engine: Engine, gatherer: Gatherer, order_gathers: Callable[[], None]) -> None:
        self.engine, self.gatherer, self.order_gathers = engine, gatherer, order_gathers
        self.watches: dict[ParamInfo, tuple[EditWatch, int]] = {}  # each with the address of the copy
        self.calls = 0  # of the model, that are running
        self.edited_in_call: set[ParamInfo] = set()
        self.before_use: Callable[[], None] | None = None  # of a method that has not used the model yet
        keepers[engine] = weakref.ref(self)
        for info in engine.params:
            if is_released(info.tensor):
                info.tensor.__class__ = Released
            else:
                self.note_gathered(info)

    def note_gathered(self, info: ParamInfo) -> None:
        watch = EditWatch(info.tensor)
        self.watches[info] = watch, info.tensor.data_ptr()
        if self.engine.options.compile and (self.calls or self.gatherer.running_module() is not None):
            watch.end()  # the compiler must see plain parameters. Their version and address are still compared.

    def before_release(self, param: torch.Tensor) -> None:
        if (info := param_info_of(param)) in self.watches:
            assert info is not None
            self.settle(info)
            del self.watches[info]

    def after_release(self, param: torch.Tensor) -> None:
        if is_released(param):
            param.__class__ = Released

    def gather_for_model(self, info: ParamInfo) -> bool:
        if self.before_use is not None:
            self.before_use()
        if type(info.tensor) is not Released:
            return True
        if self.gatherer.running_module() not in self.engine.additions.by_module:
            return False
        self.gatherer.gather_for_running_module(info.tensor)
        return True

    def settle(self, info: ParamInfo) -> None:
        """Keeps an edit to the parameter's copy, or notes it for `end_call` to report."""
        if info not in self.watches:
            return
        watch, address = self.watches[info]
        if not watch.take_edit() and info.tensor.data_ptr() == address:
            return
        self.watches[info] = watch, info.tensor.data_ptr()
        if self.calls:
            self.edited_in_call.add(info)
            return
        self.engine.wait_for_uploads()
        with torch.no_grad():
            shard_of(info.tensor)[: info.spec.numel()].copy_(info.spec.select(info.tensor.detach()))
        self.order_gathers()

    @torch.compiler.disable
    def begin_call(self) -> None:
        self._settle_all()
        self.calls += 1
        if self.engine.options.compile:
            for watch, _ in self.watches.values():
                watch.end()

    @torch.compiler.disable
    def end_call(self) -> list[ParamInfo]:
        """Returns the parameters that the model has edited since the outermost call began."""
        self._settle_all()
        self.calls -= 1
        if self.calls:
            return []
        for info in [info for info in self.watches if type(info.tensor) is nn.Parameter]:
            self.note_gathered(info)
        edited, self.edited_in_call = self.edited_in_call, set()
        if not edited:
            return []
        in_order = map(param_info_of, self.engine.module.parameters())
        return [info for info in in_order if info is not None and info in edited]

    def _settle_all(self) -> None:
        for info in list(self.watches):
            self.settle(info)
