"""The tensors that a script holds under FSDP, which act as the full tensors that one process would have.

A `ShardedTensor` is a parameter, its gradient, or an elementwise function of them. A `GatheredTensor` is an ordinary
tensor that was computed from those alone. If it is a *view* of one, such as `weight[3:]`, it has a `Source`, through
which edits reach the shard and later changes of the shard reach it.

`dispatch.py` decides how each operator runs on them.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from shardwright._compat.dtensor import dtensor_like, shard_of
from shardwright._compat.edits import real_data
from shardwright._compat.subclasses import subclasses_disabled
from shardwright._compat.tensors import version_of
from shardwright.engines.fsdp import chunks
from shardwright.engines.fsdp.layout import Layout

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_SECTIONS = "shardwright_sections"  # on a pickled DTensor, whose shard has a part of each of these


class Weight(Protocol):
    """The engine's side of one parameter, which `loop.py` implements."""

    param: "ShardedTensor"
    replicated: torch.Tensor | None  # the plain leaf that the model computes with, if the parameter is not sharded
    aliases: "weakref.WeakValueDictionary[int, ShardedTensor]"  # what `.data` and `detach()` have given out

    def read(self) -> "Source": ...

    def keep_until_next_use(self, source: "Source") -> None: ...

    def before_read(self) -> None: ...

    def before_write(self) -> None: ...

    def after_write(self) -> None: ...

    def leaves(self) -> list[torch.Tensor]: ...

    def expect_full_gradient(self) -> None: ...

    def add_shard_gradient(self, gradient: torch.Tensor) -> None: ...

    def before_gradient_use(self, shard: torch.Tensor) -> None: ...

    def before_gradient_is_replaced(self) -> None: ...


class _Dispatched:
    """Sends every torch function to `dispatch`, which `dispatch.py` sets."""

    __slots__ = ()
    dispatch: ClassVar[Callable[..., Any]]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _Dispatched.dispatch(function, args, kwargs or {})


def set_dispatch(dispatch: Callable[..., Any]) -> None:
    _Dispatched.dispatch = dispatch


class ShardedTensor(DTensor):
    """A DTensor that mixes with plain tensors, and whose views can be edited."""

    __torch_function__: Any = vars(_Dispatched)["__torch_function__"]
    shard_layout: Layout
    weight_ref: "weakref.ref[Weight] | None" = None  # set if its memory is a parameter's
    addressed: torch.Tensor | None = None  # the gathered copy that its latest `data_ptr()` points to

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        return full_of(self, Source(self).full if self.shard_layout.spec.is_sharded else None)

    def to_local(self, **settings: Any) -> torch.Tensor:
        complete_if_gradient(self)
        return super().to_local(**settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = like(self, read_shard(self).clone())
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        stock = dtensor_like(self, read_shard(self))
        if sections := self.shard_layout.sections:
            vars(stock)[_SECTIONS] = sections
        return stock.__reduce_ex__(protocol)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        if not self.shard_layout.sections:
            return super().redistribute(*args, **kwargs)
        mesh = self.device_mesh
        return DTensor.from_local(self.full_tensor(), mesh, [Replicate()] * mesh.ndim).redistribute(*args, **kwargs)

    # torch.distributed.checkpoint asks these three where a shard lies.

    def __create_chunk_list__(self) -> list[Any]:
        if not self.shard_layout.sections:
            return super().__create_chunk_list__()
        return chunks.chunks_of(self.shard_layout.spec)

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        if not self.shard_layout.sections:
            return super().__create_write_items__(fqn, object)
        return chunks.write_items(fqn, self.shard_layout.spec, self.dtype)

    def __get_tensor_shard__(self, index: Any) -> Any:
        if not self.shard_layout.sections:
            return super().__get_tensor_shard__(index)
        spec = self.shard_layout.spec
        views = dict(zip((box.offsets for box in spec.boxes()), spec.views(read_shard(self)), strict=True))
        return views[tuple(index.offset)]


class GatheredTensor(torch.Tensor):
    """An ordinary tensor, with the two methods by which scripts get one from a DTensor."""

    __torch_function__: Any = vars(_Dispatched)["__torch_function__"]
    source: "Source | None" = None

    def full_tensor(self, **_: Any) -> torch.Tensor:
        return plain(self)

    to_local = full_tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = copy.deepcopy(plain(self).detach().clone()).requires_grad_(self.requires_grad)
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin


class Source:
    """A gathered copy of a sharded tensor, which is kept equal to it."""

    def __init__(self, sharded: ShardedTensor) -> None:
        self.sharded = sharded
        self.full = sharded.shard_layout.gather(read_shard(sharded))
        self.seen = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        return self.sharded.shard_layout.writes, version_of(shard_of(self.sharded))

    def is_current(self) -> bool:
        if weight := weight_of(self.sharded):
            weight.before_read()
        return self.seen == self._stamp()

    def refresh(self) -> None:
        if not self.is_current():
            real_data(self.full).copy_(self.sharded.shard_layout.gather(read_shard(self.sharded)))
            self.seen = self._stamp()

    def write_back(self) -> None:
        write_shard(self.sharded, self.sharded.shard_layout.spec.select(self.full))
        self.seen = self._stamp()


def adopt(tensor: torch.Tensor, layout: Layout) -> ShardedTensor:
    """Makes a DTensor a `ShardedTensor`, in place."""
    tensor.__class__ = ShardedTensor
    assert isinstance(tensor, ShardedTensor)
    tensor.shard_layout = layout
    return tensor


def like(other: ShardedTensor, shard: torch.Tensor) -> ShardedTensor:
    """Returns the tensor that has this shard, and lies on the ranks as `other` does."""
    if shard.requires_grad:
        return _FromShard.apply(shard, other.shard_layout, dtensor_like(other, shard.detach()))
    return adopt(dtensor_like(other, shard), other.shard_layout)


def weight_of(tensor: ShardedTensor) -> Weight | None:
    """Returns the parameter whose memory the tensor has."""
    return tensor.weight_ref() if tensor.weight_ref else None


def mark_gathered(tensor: torch.Tensor, source: Source | None = None) -> torch.Tensor:
    tensor.__class__ = GatheredTensor
    assert isinstance(tensor, GatheredTensor)
    if source is not None:
        tensor.source = source
    return tensor


def is_split(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, ShardedTensor) and tensor.shard_layout.spec.is_sharded


def is_alike(tensor: torch.Tensor, other: ShardedTensor) -> bool:
    """Returns whether this rank holds the same elements of both."""
    if isinstance(tensor, ShardedTensor) and tensor.shard_layout is other.shard_layout:
        return True
    sections = tensor.shard_layout.sections if isinstance(tensor, ShardedTensor) else vars(tensor).get(_SECTIONS, ())
    return sections == other.shard_layout.sections and is_placed_alike(tensor, other)


def is_placed_alike(tensor: torch.Tensor, other: ShardedTensor) -> bool:
    """Compares what a DTensor tells, which leaves out the sections of a fused projection."""
    return (
        isinstance(tensor, DTensor)
        and tensor.shape == other.shape
        and (tensor.placements, tensor.device_mesh) == (other.placements, other.device_mesh)
    )


def is_recorded(tensor: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def plain(tensor: GatheredTensor) -> torch.Tensor:
    if tensor.source is not None:
        tensor.source.refresh()
    with subclasses_disabled():
        return tensor.as_subclass(torch.Tensor)


def read_shard(tensor: ShardedTensor) -> torch.Tensor:
    """Returns this rank's shard, outside autograd."""
    if weight := weight_of(tensor):
        weight.before_read()
    else:
        complete_if_gradient(tensor)
    return real_data(shard_of(tensor))


def complete_if_gradient(tensor: ShardedTensor) -> None:
    """Reduces what a gradient lacks, where its parameter's group puts that off."""
    if (reference := tensor.shard_layout.deferring_weight) and (weight := reference()):
        weight.before_gradient_use(shard_of(tensor))


def local_of(tensor: ShardedTensor) -> torch.Tensor:
    """Returns this rank's shard, through which gradients flow."""
    return _ToShard.apply(tensor) if is_recorded(tensor) else read_shard(tensor)


def full_of(tensor: ShardedTensor, gathered: torch.Tensor | None) -> torch.Tensor:
    """Returns the full tensor, through which gradients flow. `gathered` has its values, if it is not replicated."""
    weight = weight_of(tensor)
    if weight and weight.replicated is not None and weight.param is tensor:
        return weight.replicated
    full = read_shard(tensor) if gathered is None else real_data(gathered)
    if not is_recorded(tensor):
        return full
    if weight and weight.param is tensor:
        weight.expect_full_gradient()
    return _ToFull.apply(tensor, [full])


def before_write(tensor: ShardedTensor) -> None:
    if weight := weight_of(tensor):
        weight.before_write()


def after_write(tensor: ShardedTensor) -> None:
    tensor.shard_layout.writes += 1
    with subclasses_disabled():
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    if weight := weight_of(tensor):
        weight.after_write()


def write_shard(tensor: ShardedTensor, values: torch.Tensor) -> None:
    before_write(tensor)
    read_shard(tensor).copy_(values.detach())
    after_write(tensor)


class _FromShard(torch.autograd.Function):
    """Gives `result`, which holds the values of `shard`, the place of `shard` in the graph."""

    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, layout: Layout, result: DTensor) -> ShardedTensor:
        ctx.layout, ctx.device = layout, shard.device
        return adopt(dtensor_like(result, shard_of(result)), layout)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient = gradients[0]  # a custom Function gives a full one
        shard = (
            shard_of(gradient)
            if isinstance(gradient, DTensor)
            else ctx.layout.mean_shard(ctx.layout.own_share(gradient))
        )
        return shard.to(ctx.device), None, None


class _ToShard(torch.autograd.Function):
    """A parameter's gradient goes to the engine, which adds it to `.grad` once FSDP has written its own there."""

    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> torch.Tensor:
        ctx.tensor = tensor
        return read_shard(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> DTensor | None:
        weight = weight_of(ctx.tensor)
        if weight and weight.param is ctx.tensor:
            weight.add_shard_gradient(gradients[0])
            return None
        return dtensor_like(ctx.tensor, gradients[0].contiguous())


class _ToFull(torch.autograd.Function):
    """A parameter is given the full gradient as it is, and the engine averages the sum of those once a pass."""

    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor, values: list[torch.Tensor]) -> torch.Tensor:
        ctx.tensor = tensor
        return values[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        tensor, weight = ctx.tensor, weight_of(ctx.tensor)
        if weight and weight.param is tensor:
            return gradients[0].to(shard_of(tensor).device), None
        layout = tensor.shard_layout
        shard = layout.mean_shard(layout.own_share(gradients[0])).to(shard_of(tensor).device)
        return dtensor_like(tensor, shard), None
