"""FSDP2. The model is sharded on the meta device and then given this rank's shards, so no other byte is copied.

A parameter that FSDP cannot shard, such as a scalar, is *replicated*: every rank holds it, and we average its gradient.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication

from shardwright._compat import fsdp, fsdp_control
from shardwright._compat.dtensor import dtensor_like, on_mesh, shard_of
from shardwright._compat.module_calls import CALL
from shardwright._compat.modules import parameter_table
from shardwright._compat.subclasses import subclasses_disabled
from shardwright.distributed.sharding import fsdp_shard
from shardwright.engines.base import Engine, ParamInfo, register_alias
from shardwright.engines.collective_order import CollectiveOrder, pass_kind
from shardwright.engines.fsdp import former
from shardwright.engines.fsdp.arguments import keeping_additions
from shardwright.engines.fsdp.deferral import Deferral
from shardwright.engines.fsdp.groups import Group
from shardwright.engines.fsdp.loop import Loop
from shardwright.engines.fsdp.quantized import serve_four_bit_weights
from shardwright.engines.fsdp.reads import Reads
from shardwright.engines.fsdp.stand_ins import register, register_stand_ins
from shardwright.engines.fsdp.turns import BEGIN_BACKWARD, END_BACKWARD, Turns
from shardwright.engines.full_tensors import average
from shardwright.engines.side_entries import SideEntries
from shardwright.loading.place import Staged
from shardwright.nested import local_tensor, map_tensors, tensors_in
from shardwright.paths import display_path
from shardwright.planning.plan import ModelPlan


class Fsdp(Engine):
    """Runs a model under `fully_shard`, with one parameter group for the root and one for each block."""

    holds_storage = True

    # Preparing

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        self.device_mesh = self.mesh.device_mesh
        self.order = CollectiveOrder(self.mesh.control)
        self.replicated = {info: info.tensor for info in self.trained if not info.spec.is_sharded}
        # FSDP refuses a container, which has no forward to hook.
        root = _Parent(self.module) if isinstance(self.module, (nn.ModuleList, nn.ModuleDict)) else self.module
        self._shard_on_meta(model, root)
        self._register_dtensors(staged)
        self.root = fsdp.Root(root)
        self.deferral = Deferral(self)
        self.groups = [
            Group(self, group, is_root=group is self.root.own_group, reshard=model.reshard, deferral=self.deferral)
            for group in self.root.groups
        ]
        self.kept = [group.kept for group in self.groups if group.kept]
        self.defers_reduction = bool(self.deferral.groups)
        self.root_group = next((group for group in self.groups if group.is_root), None)
        self.loop = Loop(self, self.groups, self.replicated)
        self.edits, self.deferral.after_reduction = self.loop.edits, self.loop.note_writes
        self.reads = Reads(self, model, self.groups, self.replicated, self.edits)
        gathered = [module for module in self.module.modules() if isinstance(module, FSDPModule)]
        self.side_entries = SideEntries(self, gathered, fsdp_control.begin_backward_of)
        self.turns: Turns | None = None
        if self.options.find_unused and self.mesh.job.size > 1:
            self.turns = Turns(self.mesh.control, self.groups)
            self.turns.guard_collectives(self.module)
            for group in self.groups:
                group.take_turns(self.turns)
        serve_four_bit_weights(self, self.groups)
        self.gradient_state.watch()

    def _shard_on_meta(self, model: ModelPlan, root: nn.Module) -> None:
        by_block: dict[str, set[nn.Parameter]] = {fqn: set() for fqn in ("", *model.blocks)}
        placements: dict[nn.Parameter, Shard] = {}
        for info, stand_in in register_stand_ins(self.params, model, self.mesh).items():
            spec = fsdp_shard(info.spec)
            assert spec is not None
            by_block[info.block].add(stand_in)
            placements[stand_in] = Shard(spec.dim)

        # A block's views are copied, and the root stays gathered until its backward, which we finish ourselves.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        pin_memory = self.mesh.device.type != "cpu"
        offload = CPUOffloadPolicy(pin_memory) if self.options.offload == "all" else OffloadPolicy()

        def shard(module: nn.Module, params: set[nn.Parameter]) -> None:
            fully_shard(
                module,
                mesh=self.device_mesh,
                shard_placement_fn=placements.get,
                offload_policy=offload,
                ignored_params=set(module.parameters()) - params or None,  # even an empty set costs it a search
            )

        # The root goes first: it could not reach a parameter that is tied across blocks once they are sharded.
        shard(root, by_block.pop(""))
        for number, (fqn, params) in enumerate(by_block.items()):
            if params:
                block = model.survey.by_fqn[fqn]
                block.register_forward_hook(_without_views)
                with keeping_additions(block):
                    shard(block, params)
                if self.mesh.job.size > 1 and not self.options.find_unused:
                    block.register_forward_pre_hook(self._order_check(number, fqn), prepend=True)

    def _register_dtensors(self, staged: Staged) -> None:
        """Gives the model this rank's shards. Replicated parameters follow, since torch's clipping refuses a mix."""
        for info in self.params:
            if info.spec.is_sharded:
                owner, name = info.owners[0]
                on_meta = parameter_table(owner)[name]
                assert isinstance(on_meta, DTensor)
                if self.mesh.tensor.size > 1:  # torch's operators on lists refuse tensors of several meshes
                    on_meta = on_mesh(on_meta, self.mesh.full_mesh)
                shard = staged.pop(info)[: info.spec.numel()].view(shard_of(on_meta).shape)
                value: torch.Tensor = dtensor_like(on_meta, shard)
            elif info.trains:
                value = self.as_shared_state(info, info.tensor.detach())
                if type(info.tensor) is nn.Parameter and not info.aliased:  # or else the model computes with that one
                    self.replicated[info] = nn.Parameter(info.tensor.detach(), info.tensor.requires_grad)
                    vars(self.replicated[info]).update(vars(info.tensor))
                    register_alias(self.replicated[info], info)
            else:
                continue
            original = info.tensor
            info.tensor = info.optim_shard = nn.Parameter(value, original.requires_grad)
            if not info.packing:  # whose attributes hold all of its scales
                for name, attribute in vars(original).items():
                    vars(info.tensor).setdefault(name, attribute)
            register_alias(info.tensor, info)
            register(info, info.tensor)
            if not (info.packing or original is self.replicated.get(info)):
                former.mark_replaced(original)

    def _order_check(self, number: int, fqn: str) -> Callable[..., None]:
        @torch.compiler.disable
        def visit(*_: Any) -> None:
            gathers = torch.is_grad_enabled() or self.mesh.shard.size > 1 or self.mesh.batch.size > 1
            if gathers and not self.gradient_state.running:
                self.order.visit(number, lambda: f"the forward of {display_path(fqn)}")

        return visit

    def leaves(self) -> Iterable[tuple[ParamInfo, torch.Tensor]]:
        return self.replicated.items()  # each group attaches its unsharded parameters as they appear

    # Forward and backward

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.order.restart(pass_kind(name, self.module))
        output = self._run(name, method, args, kwargs)
        if name == "generate" or not torch.is_grad_enabled():
            output = self._outliving_release(output)
            self.release()  # no backward pass will free the root's parameters
        elif name == CALL or self.order.last is not None:
            self._end_forward()
        return output

    def call_method(
        self, name: str, method: Callable[..., Any], args: Any, kwargs: Any, before_gathering: Callable[[], None]
    ) -> Any:
        """As `call`, but a method that gathers nothing leaves no trace."""
        gathered = False

        def before_unshard(group: Group) -> None:
            nonlocal gathered
            if not gathered and (group.managed.is_in_use() or not group.managed.is_unsharded()):
                gathered = True
                before_gathering()
            self.edits.keep_group(group)

        position = self.order.kind, self.order.last, self.order.visits
        self.order.restart(pass_kind(name, self.module))
        try:
            with ExitStack() as stack:
                for group in self.groups:
                    stack.enter_context(group.managed.before_unshard(partial(before_unshard, group)))
                output = self._run(name, method, args, kwargs)
            if not torch.is_grad_enabled():
                output = self._outliving_release(output)
        finally:
            if gathered and not torch.is_grad_enabled():
                self.release()
        if self.order.last is None:
            self.order.kind, self.order.last, self.order.visits = position
        elif torch.is_grad_enabled():
            self._end_forward()
        return output

    def _run(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._enter_model(name)
        try:
            output = method(*args, **kwargs)
            if self.turns:
                self.turns.end_call()
            self._keep_edits()
        finally:
            self._leave_model()
        return output

    @torch.compiler.disable
    def _enter_model(self, name: str) -> None:
        self.loop.drop_copies()
        if self.turns:
            self.turns.method = name
        self.edits.method, self.reads.in_model_call = name, True
        self.reads.register_root(unsharded=True)
        for kept in self.kept:
            kept.call_has_grad = name != "generate" and torch.is_grad_enabled()

    @torch.compiler.disable
    def _keep_edits(self) -> None:
        self.edits.keep_all()
        self.loop.restore_replicated(self.replicated)

    @torch.compiler.disable
    def _leave_model(self) -> None:
        self.reads.in_model_call = False
        self.edits.forget_copies()
        self.reads.register_root(unsharded=False)
        for kept in self.kept:
            kept.call_has_grad = False

    def _outliving_release(self, output: Any) -> Any:
        """Copies the outputs that are views of the root's unsharded parameters, whose memory is about to be freed."""
        return _copy_aliases(output, self.root_group.unsharded.values()) if self.root_group else output

    def _end_forward(self) -> None:
        if self.mesh.job.size > 1 and not self.turns:
            self.order.visit(-1, lambda: "the end of the forward pass")

    def align(self) -> None:
        if self.turns:
            self.turns.meet(BEGIN_BACKWARD)

    def begin_backward(self, sync: bool) -> None:
        self.deferral.is_on = self.defers_reduction and not sync

    def stop_deferring(self) -> bool:
        self.deferral.is_on = False
        self.deferral.reduce()
        return True

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        # Gradients may come after their block was reduced, or with no block's hook to see them.
        if any(group.has_gradients() for group in self.groups):
            self.root.finish_backward()
        if self.turns:
            self.turns.meet(END_BACKWARD)
            self.root.finish_backward()  # which waits for the reductions that this rank has served
        if self.deferral.is_on:
            self.deferral.end_pass()
            self.deferral.is_on = False
        plain_params = self.replicated.values()
        gradients = [torch.zeros_like(plain) if plain.grad is None else plain.grad for plain in plain_params]
        average(gradients, self.mesh)
        for (info, plain), gradient in zip(self.replicated.items(), gradients, strict=True):
            plain.grad = None
            if info.tensor.grad is None:
                info.tensor.grad = self.as_shared_state(info, gradient)
            else:
                local_tensor(info.tensor.grad).add_(gradient)
        self.edits.keep_all()
        self.edits.forget_copies()
        self.deferral.materialize([*self.loop.shard_gradients, *self.loop.full_gradients])
        self.loop.reduce_gradients()

    def count_sent(self, arrived: set[int]) -> int:
        return sum(group.managed.backward_collectives() for group in self.groups)

    def abandon_forward(self) -> None:
        """Drops the gradients that were not reduced, and lets FSDP end the iteration."""
        for group in self.groups:
            group.drop_gradients()
        self.root.abandon_forward()
        self.root.finish_backward()
        self._reshard()
        for kept in self.kept:
            if not kept.until_step:
                kept.drop_all()

    def abandon_backward(self, arrived: set[int]) -> None:
        self.deferral.is_on = False
        self.abandon_forward()
        self.loop.drop_gradients()
        for plain in self.replicated.values():
            plain.grad = None
        for param in (self.params[index].tensor for index in arrived):
            if param.grad is None:
                param.grad = torch.zeros_like(param)

    def _reshard(self) -> None:
        for group in self.root.groups:
            group.reshard()

    # The step, and state

    def reduce_deferred(self) -> None:
        self.deferral.reduce()

    def forget_deferred(self, indexes: set[int]) -> None:
        self.deferral.forget(self.params[index] for index in indexes)

    def gradient(self, info: ParamInfo) -> torch.Tensor | None:
        """Leaves out what has not been reduced yet, where a script's `to_local()` would reduce it."""
        if info in self.deferral.placeholders:
            return None
        with subclasses_disabled():
            gradient = info.tensor.grad
        return shard_of(gradient).detach() if isinstance(gradient, DTensor) else gradient

    def gradients(self, infos: Iterable[ParamInfo]) -> list[torch.Tensor]:
        infos, sums = list(infos), self.deferral.sums
        return super().gradients(infos) + [local_tensor(sums[info]) for info in infos if info in sums]

    def release(self) -> None:
        """Reshards every group. Those that keep their gathered weights go on doing so."""
        self._keep_edits()
        self._reshard()
        self.wait_for_uploads()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.release()
        self.deferral.reduce()  # for a method of the optimizer that is called inside a window
        for kept in self.kept:
            kept.drop_for_step()
        # The optimizer may also hold plain tensors, of another model or of none.
        with implicit_replication(), self.loop.stock_dtensors():
            yield

    def counting_edits(self, info: ParamInfo) -> AbstractContextManager[Callable[[], int]]:
        return self.loop.counting_edits(info)

    def present_state(self, state: Mapping[Any, Any], to_script: bool) -> None:
        self.loop.present_state(state, to_script)

    @contextmanager
    def editing(self) -> Iterator[None]:
        self.release()
        for kept in self.kept:
            kept.drop_all()
        try:
            yield
        finally:
            self.loop.note_writes()

    def confirm_edits(self) -> None:
        self.loop.confirm_edits()

    def local_shard(self, info: ParamInfo) -> torch.Tensor:
        if weight := self.loop.weights.get(info):
            weight.before_read()
        return super().local_shard(info)

    def as_state(self, info: ParamInfo, elements: torch.Tensor) -> torch.Tensor:
        shard = super().as_state(info, elements)
        if self.options.offload == "optimizer" or not isinstance(info.optim_shard, DTensor):
            return shard
        return dtensor_like(info.tensor, shard)

    def as_shared_state(self, info: ParamInfo, full: torch.Tensor) -> torch.Tensor:
        mesh = self.mesh.full_mesh
        return DTensor.from_local(full, mesh, [Replicate()] * mesh.ndim)


class _Parent(nn.Module):
    """Stands as FSDP's root for a model that is a container."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def _without_views(module: nn.Module, _args: Any, output: Any) -> Any:
    """Copies a block's outputs that are views, where an in-place operator would drop FSDP's pre-backward hook."""
    output = map_tensors(output, lambda t: t.clone() if t.requires_grad and fsdp.is_view(t) else t)
    if all(tensor.grad_fn is not None for tensor in tensors_in(output)):
        return output
    return _copy_aliases(output, module.parameters())


def _copy_aliases(output: Any, unsharded: Iterable[torch.Tensor]) -> Any:
    """Copies the outputs that share the memory of these parameters. Reading it once it is freed ends the process."""
    if torch.compiler.is_compiling():
        return output
    addresses = {param.untyped_storage().data_ptr() for param in unsharded if not isinstance(param, DTensor)} - {0}
    return map_tensors(output, lambda tensor: tensor.clone() if _address(tensor) in addresses else tensor)


def _address(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0
