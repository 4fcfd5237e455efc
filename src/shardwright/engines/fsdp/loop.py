"""Ties what the training loop does with FSDP's parameters to the engine: its edits, and gradients of its own.

`tensors.py` has the parameters' class. A loop that only steps an optimizer passes through none of this.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardwright._compat import operators
from shardwright._compat.autograd import accumulator_of, queue_callback
from shardwright._compat.dtensor import dtensor_like, shard_of
from shardwright._compat.edits import real_data
from shardwright._compat.subclasses import subclasses_disabled
from shardwright.distributed.control import digest
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.fsdp import dispatch  # noqa: F401  (which `tensors.py` calls)
from shardwright.engines.fsdp.edits import Edits
from shardwright.engines.fsdp.groups import Group
from shardwright.engines.fsdp.layout import Layout
from shardwright.engines.fsdp.on_shards import shard_for
from shardwright.engines.fsdp.quantized import refuse_edit
from shardwright.engines.fsdp.tensors import ShardedTensor, Source, adopt, is_placed_alike
from shardwright.errors import ShardwrightError, listing
from shardwright.paths import display_path

_EVERY_RANK = (
    "Each rank holds a shard of it, so every rank must make the edit. To edit on one rank, enter "
    "`with sw.unsharded(model):` on all ranks."
)

operators.allow_foreach(ShardedTensor)


class Loop:
    """One model's parameters, as the script sees them."""

    def __init__(self, engine: Engine, groups: list[Group], replicated: dict[ParamInfo, torch.Tensor]) -> None:
        self.engine = engine
        self.keeping = [group for group in groups if group.kept]
        self.edits = Edits(engine, groups, self._write_for_model)
        self.weights = {
            member.info: LoopWeight(self, member.info, group)
            for group in groups
            for member in group.members
            if not member.info.packing
        }
        self.weights |= {info: LoopWeight(self, info, None, plain) for info, plain in replicated.items()}
        self.gathered: dict[LoopWeight, Source] = {}  # for a loop that goes through one weight row by row
        self.addressed: dict[LoopWeight, Source] = {}  # the copies that `data_ptr()` has pointed to
        self.edited: Counter[int] = Counter()  # how often each was edited since the ranks last compared
        self.agreed_edits: set[int] = set()
        self.shard_gradients: dict[ParamInfo, torch.Tensor] = {}  # of the running backward pass
        self.full_gradients: dict[ParamInfo, torch.Tensor] = {}

    def _write_for_model(self, info: ParamInfo, full: torch.Tensor) -> None:
        if info.packing:
            refuse_edit(info)
        weight = self.weights[info]
        assert weight.group is not None
        self.engine.wait_for_uploads()
        real_data(shard_of(weight.param)).copy_(info.spec.select(full.detach()))
        weight.param.shard_layout.writes += 1
        weight.group.managed.gather_after_current_stream()

    @torch.compiler.disable
    def confirm_edits(self) -> None:
        """Checks that all ranks have made the loop's edits. A series of edits that has passed once is not checked."""
        for group in self.keeping:
            if group.kept and not group.managed.is_in_use() and (outdated := group.kept.outdated()):
                group.forget_gathered(outdated)
                self.edited.update(info.index for info in outdated)
        if not self.edited:
            return
        edited, self.edited = self.edited, Counter[int]()
        series = digest(list(edited.items()))
        if series not in self.agreed_edits:
            paths = listing((display_path(self.engine.params[index].path) for index in edited), 3)
            low, high = self.engine.mesh.control.barrier(f"the end of edits to {paths}", series, hint=_EVERY_RANK)
            if low != high:
                raise ShardwrightError(f"the ranks made different edits to {paths}.", _EVERY_RANK)
            self.agreed_edits.add(series)

    def restore_replicated(self, replicated: dict[ParamInfo, torch.Tensor]) -> None:
        """Puts back the replicated parameters that the model has parted from their DTensor, by assigning `.data`."""
        for info, plain in replicated.items():
            shard = shard_of(info.tensor)
            if plain.untyped_storage() is not shard.untyped_storage():
                real_data(shard).copy_(plain.detach())
                plain.data = shard.detach()

    def drop_copies(self) -> None:
        self.gathered.clear()
        self.addressed.clear()

    def note_writes(self) -> None:
        """Says that the engine may have changed any parameter or gradient."""
        self.drop_copies()
        for weight in self.weights.values():
            weight.param.shard_layout.writes += 1

    @contextmanager
    def stock_dtensors(self) -> Iterator[None]:
        """Makes the parameters and their gradients ordinary DTensors, on which an optimizer is quickest.

        Frozen weights that stay gathered are left as they are, so that a write to one is seen.
        """
        params = [weight.param for weight in self.weights.values() if not weight.is_kept()]
        for param in params:
            param.__class__ = DTensor  # type: ignore[assignment]
            if type(gradient := param.grad) is ShardedTensor:
                gradient.__class__ = DTensor  # type: ignore[assignment]
        try:
            yield
        finally:
            for param in params:
                param.__class__ = ShardedTensor
            self.note_writes()

    @contextmanager
    def counting_edits(self, info: ParamInfo) -> Iterator[Callable[[], int]]:
        """Undoes `stock_dtensors` for one parameter, since neither `.data` nor foreach operators raise its version."""
        param = self.weights[info].param
        before, param.__class__ = type(param), ShardedTensor
        writes = param.shard_layout.writes
        try:
            yield lambda: param.shard_layout.writes - writes
        finally:
            if type(gradient := param.grad) is ShardedTensor and before is DTensor:
                gradient.__class__ = DTensor  # type: ignore[assignment]
            param.__class__ = before

    def present_state(self, state: Mapping[Any, Any], to_script: bool) -> None:
        """Lets the script treat optimizer state that is sharded like its weight as it treats the weight."""
        for weight in self.weights.values():
            param = weight.param
            values = state.get(param, {})
            for name, value in values.items():
                if not to_script and type(value) is ShardedTensor:
                    value.__class__ = DTensor  # type: ignore[assignment]
                elif not to_script and weight.group and _is_whole_like(value, param):  # the script has assigned it
                    values[name] = dtensor_like(param, shard_for(param, value).contiguous().clone())
                elif to_script and type(value) is DTensor:
                    if layout := vars(value).get("shard_layout"):
                        adopt(value, layout)
                    elif is_placed_alike(value, param):
                        adopt(value, param.shard_layout)

    # Gradients of what the loop has computed from the parameters

    def add_gradient(self, info: ParamInfo, gradient: torch.Tensor, is_shard: bool) -> None:
        if gradient.device.type == self.engine.mesh.device.type:
            self._admit(info, gradient, is_shard)
        else:
            # An offloaded weight's comes on the host's thread. If it began the pass, the device's thread would find the
            # pass running from another block on, on each rank, and the ranks would reduce different groups.
            queue_callback(partial(self._admit, info, gradient, is_shard))

    def _admit(self, info: ParamInfo, gradient: torch.Tensor, is_shard: bool) -> None:
        admitted = self.engine.gradient_state.arrive(info.index, gradient, is_mean=is_shard)
        assert admitted is not None
        pending = self.shard_gradients if is_shard else self.full_gradients
        pending[info] = pending[info] + admitted if info in pending else admitted

    def reduce_gradients(self) -> None:
        """Adds them to `.grad`, after FSDP's own reductions."""
        shards = list(self.shard_gradients.items())
        for info in sorted(self.full_gradients, key=lambda info: info.index):
            shards.append((info, self.weights[info].param.shard_layout.mean_shard(self.full_gradients.pop(info))))
        self.drop_gradients()
        for info, shard in shards:
            param = info.tensor
            shard = shard.to(param.device, param.dtype, copy=True, memory_format=torch.contiguous_format)
            if param.grad is None:
                param.grad = dtensor_like(param, shard)
            else:
                shard_of(param.grad).add_(shard)
        self.note_writes()

    def drop_gradients(self) -> None:
        self.shard_gradients.clear()
        self.full_gradients.clear()


def _is_whole_like(value: object, param: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, DTensor) and value.shape == param.shape


class LoopWeight:
    """One parameter: the `Weight` of `tensors.py`."""

    def __init__(
        self, loop: Loop, info: ParamInfo, group: Group | None, replicated: torch.Tensor | None = None
    ) -> None:
        self.loop, self.info, self.group, self.replicated = loop, info, group, replicated
        layout = Layout(info.spec, loop.engine.mesh, display_path(info.path), loop.engine.gradient_state.own_share)
        self.param = adopt(info.tensor, layout)
        self.param.weight_ref = weakref.ref(self)
        if group and group.deferral:
            self.param.shard_layout.deferring_weight = self.param.weight_ref
        self.aliases: weakref.WeakValueDictionary[int, ShardedTensor] = weakref.WeakValueDictionary()
        self.accumulator: torch.autograd.graph.Node | None = None

    def read(self) -> Source:
        """Returns a gathered copy. The last one is kept, and all that a custom Function's kernels may point to."""
        gathered = self.loop.gathered
        if self in self.loop.addressed and self.loop.addressed[self].is_current():
            return self.loop.addressed[self]
        if self not in gathered or not gathered[self].is_current():
            if not operators.in_custom_function():
                gathered.clear()
            gathered[self] = Source(self.param)
        return gathered[self]

    def keep_until_next_use(self, source: Source) -> None:
        """Keeps a copy until the model next runs or steps."""
        self.loop.addressed[self] = source

    def before_read(self) -> None:
        if self.group is not None:
            self.loop.edits.keep(self.group, self.info)

    def before_write(self) -> None:
        self.before_read()
        self.loop.engine.wait_for_uploads()

    def after_write(self) -> None:
        loop, group = self.loop, self.group
        if group is None:
            return
        loop.edited[self.info.index] += 1
        if group.managed.is_in_use() and group.managed.is_unsharded():
            loop.edits.overwrite(group, self.info, Source(self.param).full)
        else:
            group.forget_gathered([self.info])
        group.managed.gather_after_current_stream()

    def is_kept(self) -> bool:
        return self.group is not None and self.group.kept is not None and self.info in self.group.kept

    def before_gradient_use(self, shard: torch.Tensor) -> None:
        if self.group and self.group.deferral:
            self.group.deferral.before_use(self.info, self.param.shard_layout, shard)

    def before_gradient_is_replaced(self) -> None:
        if self.group and self.group.deferral:
            self.group.deferral.forget([self.info])

    def leaves(self) -> list[torch.Tensor]:
        """Returns the tensors to which autograd gives this parameter's gradient."""
        if self.replicated is not None:
            return [self.replicated]
        assert self.group is not None
        unsharded = self.group.unsharded.get(self.info)
        return [self.param] if unsharded is None else [self.param, unsharded]

    def expect_full_gradient(self) -> None:
        """Takes the gradients that reach the parameter itself, which autograd would set as its `.grad`."""
        if self.accumulator is not None or not self.param.requires_grad:
            return
        reference = weakref.ref(self)

        def take(gradients: tuple[torch.Tensor | None]) -> tuple[None] | None:
            weight, gradient = reference(), gradients[0]
            if weight is None or gradient is None:
                return None
            is_shard = isinstance(gradient, DTensor)
            weight.loop.add_gradient(weight.info, shard_of(gradient) if is_shard else gradient, is_shard)
            return (None,)

        with subclasses_disabled():
            self.accumulator = accumulator_of(self.param)
        self.accumulator.register_prehook(take)

    def add_shard_gradient(self, gradient: torch.Tensor) -> None:
        self.loop.add_gradient(self.info, gradient, is_shard=True)
