"""FSDP2. The model is sharded on the meta device and then given this rank's shards, so no other byte is copied."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication

from shardwright.distributed.groups import set_timeout as set_timeout
from shardwright.distributed.mesh import Mesh as Mesh
from shardwright.distributed.sharding import DimShard
from shardwright.engines.base import Engine, ParamInfo, register_alias
from shardwright.engines.collective_order import CollectiveOrder
from shardwright.engines.fsdp.units import Units
from shardwright.engines.full_tensors import average
from shardwright.errors import ShardwrightError as ShardwrightError
from shardwright.loading.place import Staged
from shardwright.nested import local_tensor, map_tensors
from shardwright.paths import display_path
from shardwright.planning.optimizers import alike as alike
from shardwright.planning.optimizers import requirements_of as requirements_of
from shardwright.planning.optimizers import trial as trial
from shardwright.planning.plan import ModelPlan
from shardwright.planning.plan import Plan as Plan


class Fsdp(Engine):
    holds_storage = True

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        self.enlist(model)
        mesh, self.device_mesh = self.mesh, self.mesh.device_mesh
        self.order = CollectiveOrder(mesh.control)
        owned: dict[str, set[nn.Parameter]] = {key: set() for key in ("", *model.blocks)}
        placements: dict[nn.Parameter, Shard] = {}
        for info in self.params:
            if not isinstance(info.spec, DimShard):
                continue
            empty = torch.empty(info.shape, dtype=info.dtype, device="meta")
            stand_in = nn.Parameter(empty, info.tensor.requires_grad)
            owned[info.block].add(stand_in)
            placements[stand_in] = Shard(info.spec.dim)
            for owner, name in info.owners:
                owner._parameters[name] = stand_in

        # A block's views are copied, and the root stays gathered until its backward, which we finish ourselves.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        # FSDP refuses a container, which has no forward to hook.
        root = _Parent(self.module) if isinstance(self.module, (nn.ModuleList, nn.ModuleDict)) else self.module
        offload = CPUOffloadPolicy(mesh.device.type != "cpu") if self.options.offload == "all" else OffloadPolicy()
        # The root goes first: it could not reach a weight that is tied across blocks once they are sharded.
        for number, (key, params) in enumerate(owned.items()):
            module = model.survey.by_fqn[key] if key else root
            if key and not params:
                continue
            if key:
                module.register_forward_hook(_without_views)
            others = {param for param in module.parameters() if param not in params}
            fully_shard(
                module,
                mesh=self.device_mesh,
                shard_placement_fn=placements.get,
                offload_policy=offload,
                ignored_params=others,
            )
            if key and mesh.job.size > 1:
                module.register_forward_pre_hook(self._visitor(number, key), prepend=True)

        # A weight that stays whole is still shown as a DTensor, since torch's clipping refuses a mix.
        self.whole = {info: info.tensor for info in self.trained if not info.spec.is_sharded}
        for info in self.params:
            owner, name = info.owners[0]
            if info.spec.is_sharded:
                param: Any = owner._parameters[name]
                shard = staged.pop(info)[: info.spec.numel()].view(local_tensor(param).shape)
                value = DTensor(shard, param._spec, requires_grad=False)
            elif info.trains:
                value = DTensor.from_local(
                    info.tensor.detach(), self.device_mesh, [Replicate()] * self.device_mesh.ndim
                )
            else:
                continue
            original = info.tensor
            info.tensor = info.optim_shard = nn.Parameter(value, original.requires_grad)
            vars(info.tensor).update({k: v for k, v in vars(original).items() if k not in vars(info.tensor)})
            register_alias(info.tensor, info)
            for owner, name in info.owners:
                owner._parameters[name] = info.tensor
        self.units = Units(self, root, model)
        self.gradient_state.watch()

    def leaves(self) -> Iterable[tuple[ParamInfo, torch.Tensor]]:
        return self.whole.items()  # gathered weights are attached as they appear

    def _visitor(self, number: int, key: str) -> Callable[..., None]:
        @torch.compiler.disable
        def visit(*_: Any) -> None:
            if torch.is_grad_enabled() and not self.gradient_state.running:
                self.order.visit(number, lambda: f"the forward of {display_path(key)}")

        return visit

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.order.restart()
        output = method(*args, **kwargs)
        if name == "generate" or not torch.is_grad_enabled():
            self.release()  # or `parameters()` would yield the gathered copies until the next backward
        elif self.mesh.job.size > 1 and (name == "_call_impl" or self.order.last is not None):
            self.order.visit(-1, lambda: "the end of the forward pass")
        return output

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        self.units.finish_backward()
        gradients = [torch.zeros_like(plain) if plain.grad is None else plain.grad for plain in self.whole.values()]
        average(gradients, self.mesh)
        for (info, plain), gradient in zip(self.whole.items(), gradients, strict=True):
            plain.grad = None
            if info.tensor.grad is None:
                info.tensor.grad = self.as_shared_state(info, gradient)
            else:
                local_tensor(info.tensor.grad).add_(gradient)

    def count_sent(self, arrived: set[int]) -> int:
        return self.units.count_turns()

    def abandon_forward(self) -> None:
        self.units.reset()

    def abandon_backward(self, arrived: set[int]) -> None:
        self.units.reset()
        for plain in self.whole.values():
            plain.grad = None
        for param in (self.params[index].tensor for index in arrived):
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

    def as_state(self, info: ParamInfo, elements: torch.Tensor) -> torch.Tensor:
        shard = super().as_state(info, elements)
        if self.options.offload == "optimizer" or not isinstance(info.tensor, DTensor):
            return shard
        return DTensor(shard, _retyped(info.tensor, shard.dtype), requires_grad=False)

    def as_shared_state(self, info: ParamInfo, whole: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(whole, self.device_mesh, [Replicate()] * self.device_mesh.ndim)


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
