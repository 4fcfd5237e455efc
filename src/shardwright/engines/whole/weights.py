"""Follows one parameter through an `unsharded` block: whether it was edited or replaced, and what its value is now."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright._compat.autograd import accumulator_of
from shardwright._compat.gradient_hooks import Hooks, hooks_of
from shardwright._compat.modules import parameter_table
from shardwright._compat.subclasses import name_of, reads_attribute, subclasses_disabled
from shardwright._compat.tensors import is_copy_on_write, mark_copy_on_write, version_of
from shardwright.distributed.fingerprint import fingerprint
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.engines.whole.redirect import target_of
from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.paths import display_path
from shardwright.planning.four_bit import Packing


def _refuse_gradient(*_: Any) -> NoReturn:
    raise ShardwrightError(
        "the gradients of the training loop stay sharded inside sw.unsharded(), so `.grad` cannot be used there.",
        "Clip with sw.clip_grad_norm_() outside the block. Inside it, use torch.autograd.grad(), or enter it after "
        "opt.zero_grad().",
    )


class _ShardedGradient(torch.Tensor):
    """Stands in a whole parameter's `.grad` while the engine has one. With None there, clipping would do nothing."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not reads_attribute(function) or name_of(function) in ("data", "T", "mT"):
            _refuse_gradient()
        with subclasses_disabled():
            return function(*args)


@dataclass(eq=False)
class Weight:
    """`tensor` is what the model holds inside the block: a whole parameter, or the engine's own if that is whole."""

    info: ParamInfo
    tensor: torch.Tensor
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.memory = self.tensor.detach()
        self.required_grad = self.tensor.requires_grad
        self.version, self.touched = version_of(self.tensor), False
        self.checksum = fingerprint(self.info.packing.to_bytes(self.tensor)) if self.info.packing else None
        # A version misses writes through `.data`, which take this mark off. Not every allocator can set it.
        self.marked = type(self.tensor) is nn.Parameter and mark_copy_on_write(self.memory)
        self.accumulator: torch.autograd.graph.Node | None = None  # held, or autograd drops it with its hook

    def stand_for_gradient(self) -> None:
        """Shows that the engine holds a gradient, and refuses to add to it."""
        self.tensor.grad = self.memory.new_empty(()).expand(self.memory.shape).as_subclass(_ShardedGradient)
        self.accumulator = accumulator_of(self.tensor)
        self.refusal = self.accumulator.register_prehook(self._before_accumulating)

    def _before_accumulating(self, _gradients: object) -> None:
        if isinstance(self.tensor.grad, _ShardedGradient):
            _refuse_gradient()

    def gradient_was_cleared(self) -> bool:
        return self.accumulator is not None and not isinstance(self.tensor.grad, _ShardedGradient)

    def has_own_gradient(self) -> bool:
        """Whether a backward pass inside the block has left a gradient, which no engine has seen."""
        gradient = self.tensor.grad if self.tensor is not self.info.tensor else None
        return gradient is not None and not isinstance(gradient, _ShardedGradient) and bool(gradient.any())

    def end(self) -> None:
        if self.accumulator is not None:
            self.refusal.remove()
            if isinstance(self.tensor.grad, _ShardedGradient):
                self.tensor.grad = None

    def retire(self) -> None:
        """Gives the engine's parameter the hooks that were set on its copy, which no gradient may reach from now on."""
        whole, own = self.tensor, self.info.tensor
        if whole is own or not whole.requires_grad:
            return
        if own.requires_grad:
            for kind, register in enumerate((own.register_hook, own.register_post_accumulate_grad_hook)):
                hooks = hooks_of(whole, kind)
                for key in list(hooks):
                    register(partial(_while_registered, hooks, key))
        whole.register_hook(partial(_refuse_late_gradient, self.info.path))

    def held(self) -> list[torch.Tensor | None]:
        """Returns what stands in each of the parameter's places now."""
        found = (parameter_table(module).get(name) for module, name in self.places)
        return [self.tensor if t is not None and param_info_of(t) is self.info else t for t in found]

    def current(self) -> torch.Tensor:
        """Returns the tensor with the value to keep."""
        first = self.held()[0]
        if first is None or self.obstacle():
            return self.tensor if self.info.packing else self.memory
        return target_of(first)

    def value(self) -> torch.Tensor:
        """Returns that value in the form that the engine shards."""
        return self.info.packing.to_bytes(self.current()) if self.info.packing else self.current().detach()

    def was_repacked(self) -> bool:
        return self.info.packing is not None and Packing.of(self.current()) != self.info.packing

    def is_in_place(self) -> bool:
        return _same_memory(self.current(), self.memory)

    def may_have_changed(self, data_uses: set[int]) -> bool:
        """`data_uses` has the ids of the parameters whose `.data` was read, for those without the mark."""
        if self.checksum is not None:  # no version tells of a 4-bit weight's scales
            return fingerprint(self.value()) != self.checksum
        written = not is_copy_on_write(self.memory) if self.marked else id(self.tensor) in data_uses
        self.touched = self.touched or written or version_of(self.tensor) != self.version or not self.is_in_place()
        return self.touched

    def obstacle(self) -> str:
        """Says what was done to the parameter that its engine cannot follow, if anything."""
        path, held, memory = display_path(self.info.path), self.held(), self.memory
        present = [tensor for tensor in held if tensor is not None]
        if len(present) < len(held):
            return f"{path} was removed from its module"
        if not all(_same_memory(tensor, present[0]) for tensor in present):
            return f"{path} was untied"
        if (packing := self.info.packing) and not packing.takes(target_of(present[0])):
            return f"{path} was dequantized, or quantized in another way"
        if present[0].shape != memory.shape:
            return f"{path} was resized from {tuple(memory.shape)} to {tuple(present[0].shape)}"
        if present[0].dtype != memory.dtype:
            return f"{path} was cast from {dtype_text(memory.dtype)} to {dtype_text(present[0].dtype)}"
        return f"{path} was moved to the meta device" if present[0].is_meta else ""

    def put_back(self) -> None:
        """Has the parameter in all its places again, and in the memory that it had."""
        for module, name in self.places:
            vars(module).pop(name, None)  # `weight_norm` leaves a plain attribute of that name
            parameter_table(module)[name] = self.tensor
        if self.tensor is self.info.tensor and not _same_memory(self.tensor, self.memory):
            self.tensor.data = self.memory


def _while_registered(hooks: Hooks, key: int, value: torch.Tensor) -> Any:
    return hooks[key](value) if key in hooks else None


def _refuse_late_gradient(path: str, _gradient: torch.Tensor) -> NoReturn:
    raise ShardwrightError(
        f"a backward pass has reached the copy of {display_path(path)} from a sw.unsharded() block that has ended.",
        "Compute that part of the loss outside the block, or in a method of the model. Or detach() the copy.",
    )


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one is other or one.layout != torch.strided or other.layout != torch.strided:
        return one is other or one.layout == other.layout != torch.strided
    layouts = [(each.dtype, each.shape, each.stride(), each.storage_offset()) for each in (one, other)]
    return layouts[0] == layouts[1] and one.untyped_storage() is other.untyped_storage()
