"""Between uses, a ZeRO-3 parameter is an empty tensor. Reading or editing it would silently do nothing.

So for exactly that time it has a class of its own. That answers what needs no values, such as `shape`, gathers the
parameter if the model's own code uses it, and refuses the rest. A gathered parameter's operators pay nothing for this.
"""

import sys
import weakref
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from shardwright._compat.bypasses import apply_functions_through
from shardwright._compat.subclasses import GRAD_ATTRIBUTES, name_of, reads_attribute, subclasses_disabled
from shardwright._compat.zero3 import COMPARES_KINDS, NotesGathering, full_shape
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.errors import ShardwrightError
from shardwright.nested import map_tensors, tensors_in
from shardwright.paths import display_path

_OF_THE_SHAPE = frozenset("shape size numel nelement dim ndim ndimension nbytes stride __len__".split())
_LIKE = frozenset("zeros_like ones_like empty_like full_like rand_like randn_like".split())
_VIEWS = frozenset("data T mT H mH real imag".split())  # the attributes that have values
_NEED_NO_VALUES = frozenset(
    "requires_grad_ new new_zeros new_ones new_full new_empty new_tensor register_hook retain_grad is_inference "
    "register_post_accumulate_grad_hook is_floating_point is_complex is_contiguous is_pinned element_size get_device "
    "data_ptr untyped_storage __hash__ __dir__".split()
)
# They need no values if they change nothing, and only the dtype and the device of a second tensor.
_CONVERSIONS = frozenset("to type_as cpu cuda float half bfloat16".split())
_ENGINES = ("deepspeed.", "shardwright.")


class Keeper(Protocol):
    """What a released parameter needs of its engine."""

    def note_gathered(self, info: ParamInfo) -> None: ...

    def gather_for_model(self, info: ParamInfo) -> bool:
        """Gathers the parameter if the model is running, and returns whether it is."""


keepers: "weakref.WeakKeyDictionary[object, weakref.ref[Keeper]]" = weakref.WeakKeyDictionary()  # by engine


class Released(NotesGathering):
    """The class of a parameter while it is empty."""

    def on_gathered(self) -> None:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        if (info := param_info_of(self)) and (keeper := _keeper_of(info)):
            keeper.note_gathered(info)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter of shape {tuple(full_shape(self))} and {self.dtype}, sharded by ZeRO-3"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _comes_from_an_engine(sys._getframe(1)):
            name = name_of(function)
            if name in _OF_THE_SHAPE or name in _LIKE:
                args, kwargs = map_tensors((args, kwargs), _without_values)
            elif _needs_values(name, function, args, kwargs):
                _gather_or_refuse(name, tensors_in((args, kwargs)))
                if name == "data" and reads_attribute(function):
                    return args[0].detach()  # which shares the version, so that an edit is seen
                return function(*args, **kwargs)
        with subclasses_disabled():
            return function(*args, **kwargs)


def _apply_function(apply: Any, args: Any, kwargs: Any) -> Any:
    _gather_or_refuse("a custom autograd Function", tensors_in(args))
    return apply(*args, **kwargs)


@torch.compiler.disable
def copy_returned_weights(_module: nn.Module, _args: Any, output: Any) -> Any:
    """A forward hook. A weight that the model returns, as for a fused loss, would be empty by then."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is Released:
            _gather_or_refuse("forward", [tensor])
        return tensor.clone() if param_info_of(tensor) else tensor

    return map_tensors(output, copy)


apply_functions_through(Released, _apply_function)


def _keeper_of(info: ParamInfo) -> Keeper | None:
    reference = keepers.get(info.engine)
    return reference() if reference else None


def _comes_from_an_engine(frame: FrameType | None) -> bool:
    """Whether the operator's caller, past torch's own frames, is DeepSpeed or shardwright, and no layer's forward."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("torch.") or frame.f_code.co_name == "forward":
            return module.startswith(_ENGINES)
        frame = frame.f_back
    return False


def _needs_values(name: str, function: Any, args: Any, kwargs: Any) -> bool:
    if reads_attribute(function) or getattr(function, "__name__", "") == "__delete__":
        return name in _VIEWS
    if getattr(function, "__name__", "") == "__set__":
        if name in GRAD_ATTRIBUTES and args[1] is not None:
            raise ShardwrightError(
                "under ZeRO-3 a parameter is empty outside the model's forward, so its gradient cannot be assigned.",
                "Compute it with backward(), or use engine='ddp'.",
            )
        return name in _VIEWS and args[1] is not args[0]
    if name == "type":  # which casts, or without a dtype only names the type
        return len(args) > 1 or bool(kwargs)
    if name in _CONVERSIONS:
        with subclasses_disabled():
            return type(args[0]) is Released and function(*args, **kwargs) is not args[0]
    return name not in _NEED_NO_VALUES and name != COMPARES_KINDS


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor of the parameter's full shape that takes no memory."""
    if type(tensor) is not Released:
        return tensor
    with subclasses_disabled():
        return tensor.new_empty(()).expand(full_shape(tensor))


def _gather_or_refuse(name: str, tensors: list[torch.Tensor]) -> None:
    released = [tensor for tensor in tensors if type(tensor) is Released]
    if not released:  # in a container that we do not enter
        raise _refusal(name, "a parameter")
    for tensor in released:
        info = param_info_of(tensor)
        keeper = _keeper_of(info) if info else None
        if type(tensor) is Released and not (info and keeper and keeper.gather_for_model(info)):
            raise _refusal(name, display_path(info.path) if info else "a parameter")


def _refusal(name: str, path: str) -> ShardwrightError:
    cause = f"under ZeRO-3 a parameter is empty outside the model's forward, so `{name}` cannot use {path}."
    if name == "backward":
        return ShardwrightError(
            cause,
            "In place of inputs=, freeze the other weights with requires_grad_(False). Or use engine='fsdp'.",
            "To look at gradients, run the forward and torch.autograd.grad inside sw.unsharded(model).",
        )
    if name == "grad":
        return ShardwrightError(
            cause, "Run the forward and torch.autograd.grad inside `with sw.unsharded(model):`, on every rank."
        )
    return ShardwrightError(
        cause,
        "To read or edit it, use `with sw.unsharded(model):` on every rank. For an average, use sw.EMA.",
        "To use it in the loss, compute that term in forward, or in a method of the model that is given a tensor.",
        "Or use engine='fsdp'.",
    )
