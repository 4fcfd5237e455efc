"""FSDP2. The model is sharded on the meta device and then given this rank's rows, so no other byte is copied."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from shardwright.engines.base import Engine
from shardwright.engines.fsdp.units import Units
from shardwright.engines.lockstep import Lockstep
from shardwright.engines.weights import Weight, remember
from shardwright.engines.whole import average
from shardwright.errors import ShardwrightError
from shardwright.nested import local, map_tensors
from shardwright.normalization.place import Staged
from shardwright.paths import shown
from shardwright.planning.optimizers import alike, needs_of, trial
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.runtime.groups import set_timeout
from shardwright.runtime.world import World

_NO_KERNEL = "raises NotImplementedError"
_meshes: dict[tuple[Any, str, int], DeviceMesh] = {}


def _mesh(here: World, shards: int) -> DeviceMesh:
    kind = here.device.type
    key = (here.group, kind, shards)
    if key not in _meshes and shards == here.size:
        _meshes[key] = DeviceMesh.from_group(here.group, kind, mesh_dim_names=("shard",))
    elif key not in _meshes:
        _meshes[key] = init_device_mesh(kind, (here.size // shards, shards), mesh_dim_names=("replicate", "shard"))
    for group in _meshes[key].get_all_groups() if here.size > 1 else ():
        set_timeout(group, here.peers.timeout)
    return _meshes[key]


class Fsdp(Engine):
    holds_storage = True

    @classmethod
    def check(cls, plan: Plan, optimizers: list[Optimizer], here: World) -> None:
        """An optimizer that needs whole matrices may still be right on DTensors, which gather as needed."""
        known = {id(t.found.tensor): t.needs for model in plan.models for t in model.tensors}
        for optimizer in optimizers:
            for group in filter(lambda group: group["params"], optimizer.param_groups):
                needs = known.get(id(group["params"][0])) or needs_of(optimizer, group, here.device)
                if not needs.elementwise and (why := _fails_on_rows(optimizer, group, here, plan.shards)):
                    raise ShardwrightError(
                        f"engine='fsdp' cannot run this: on sharded rows, {needs.name} {why}.",
                        "These can: engine='fairscale', which shards whole tensors, and engine='ddp'.",
                    )
                on_rows = group.get("fused") and plan.options.offload != "optimizer"
                if on_rows and _fails_on_rows(optimizer, group, here, plan.shards, fused=True) == _NO_KERNEL:
                    raise ShardwrightError(
                        f"engine='fsdp' cannot run this: torch has no fused {needs.name} for sharded rows.",
                        "Leave out fused=True.",
                    )

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        weights, here = self.enlist(model), self.here
        self.mesh = _mesh(here, self.shards)
        self.norm_group = self.mesh.get_group("shard")
        self.order = Lockstep(here.peers)
        owned: dict[str, set[nn.Parameter]] = {key: set() for key in ("", *model.blocks)}
        for tensor in (tensor for tensor in weights if tensor.split):
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            stand_in = nn.Parameter(empty, tensor.found.tensor.requires_grad)
            owned[tensor.block].add(stand_in)
            for home, name in tensor.found.homes:
                home._parameters[name] = stand_in

        # A block's views are copied, and the root stays gathered until its backward, which we finish ourselves.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        # FSDP refuses a container, which has no forward to hook.
        root = _Parent(self.module) if isinstance(self.module, (nn.ModuleList, nn.ModuleDict)) else self.module
        offload = CPUOffloadPolicy(here.device.type != "cpu") if self.options.offload == "all" else OffloadPolicy()
        # The root goes first: it could not reach a weight that is tied across blocks once they are sharded.
        for number, (key, params) in enumerate(owned.items()):
            module = model.survey.by_key[key] if key else root
            if key and not params:
                continue
            if key:
                module.register_forward_hook(_without_views)
            others = {param for param in module.parameters() if param not in params}
            fully_shard(module, mesh=self.mesh, offload_policy=offload, ignored_params=others)
            if key and here.size > 1:
                module.register_forward_pre_hook(self._visitor(number, key), prepend=True)

        # A weight that stays whole is still shown as a DTensor, since torch's clipping refuses a mix.
        self.whole = {w: w.param for tensor, w in weights.items() if not tensor.split and w.trains}
        for tensor, weight in weights.items():
            home, name = tensor.found.homes[0]
            if tensor.split:
                param: Any = home._parameters[name]
                rows = staged.pop(tensor)[: weight.span[1] - weight.span[0]].view(local(param).shape)
                value = DTensor(rows, param._spec, requires_grad=False)
            elif weight.trains:
                value = DTensor.from_local(weight.param.detach(), self.mesh, [Replicate()] * self.mesh.ndim)
            else:
                continue
            original = weight.param
            weight.param = weight.operand = nn.Parameter(value, original.requires_grad)
            vars(weight.param).update({k: v for k, v in vars(original).items() if k not in vars(weight.param)})
            remember(weight.param, weight)
            for home, name in tensor.found.homes:
                home._parameters[name] = weight.param
        self.units = Units(self, root, model, weights)
        self.gradient_state.watch()

    def leaves(self) -> Iterable[tuple[Weight, torch.Tensor]]:
        return self.whole.items()  # gathered weights are attached as they appear

    def _visitor(self, number: int, key: str) -> Callable[..., None]:
        @torch.compiler.disable
        def visit(*_: Any) -> None:
            if torch.is_grad_enabled() and not self.gradient_state.running:
                self.order.visit(number, lambda: f"the forward of {shown(key)}")

        return visit

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.order.restart()
        output = method(*args, **kwargs)
        if name == "generate" or not torch.is_grad_enabled():
            self.release()  # or `parameters()` would yield the gathered copies until the next backward
        elif self.here.size > 1 and (name == "_call_impl" or self.order.last is not None):
            self.order.visit(-1, lambda: "the end of the forward pass")
        return output

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        self.units.finish_backward()
        gradients = [torch.zeros_like(plain) if plain.grad is None else plain.grad for plain in self.whole.values()]
        average(gradients, self.here)
        for (weight, plain), gradient in zip(self.whole.items(), gradients, strict=True):
            plain.grad = None
            if weight.param.grad is None:
                weight.param.grad = self.as_shared_state(weight, gradient)
            else:
                local(weight.param.grad).add_(gradient)

    def count_sent(self, arrived: set[int]) -> int:
        return self.units.count_turns()

    def abandon_forward(self) -> None:
        self.units.reset()

    def abandon_backward(self, arrived: set[int]) -> None:
        self.units.reset()
        for plain in self.whole.values():
            plain.grad = None
        for param in (self.weights[index].param for index in arrived):
            if param.grad is None:
                param.grad = torch.zeros_like(param)

    def release(self) -> None:
        """Frees the gathered weights. Afterwards the shards may be written."""
        self.units.reshard()
        self.wait_for_uploads()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.release()
        with implicit_replication():  # the optimizer may also hold plain tensors, of another model or of none
            yield

    @contextmanager
    def editing(self) -> Iterator[None]:
        self.release()
        yield

    def as_state(self, weight: Weight, elements: torch.Tensor) -> torch.Tensor:
        rows = super().as_state(weight, elements)
        if self.options.offload == "optimizer" or not isinstance(weight.param, DTensor):
            return rows
        return DTensor(rows, _retyped(weight.param, rows.dtype), requires_grad=False)

    def as_shared_state(self, weight: Weight, whole: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(whole, self.mesh, [Replicate()] * self.mesh.ndim)


def _retyped(param: Any, dtype: torch.dtype) -> Any:
    spec = param._spec
    return spec if dtype == param.dtype else spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=dtype))


class _Parent(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def _without_views(_module: nn.Module, _args: Any, output: Any) -> Any:
    """An in-place operator on a view would drop the hook that gathers the block for its backward."""
    return map_tensors(output, lambda tensor: tensor.clone() if tensor.requires_grad and tensor._is_view() else tensor)


def _fails_on_rows(optimizer: Optimizer, group: dict[str, Any], here: World, shards: int, fused: bool = False) -> str:
    mesh = _mesh(here, shards)
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]

    def split(tensor: torch.Tensor) -> list[torch.Tensor]:
        return [distribute_tensor(tensor.to(here.device), mesh, placements, src_data_rank=None)]

    try:
        (whole,), _ = trial(optimizer, group, lambda tensor: [tensor.to(here.device)])
        with implicit_replication():
            (rows,), _ = trial(optimizer, group, split, fused)
        why = "" if alike(rows.full_tensor(), whole) else "gives other numbers"  # type: ignore[attr-defined]
    except Exception as error:
        why = f"raises {type(error).__name__}"
    return next(filter(None, here.peers.gather("prepare()", why)), "")
