"""Tensors that have no memory, and the mode through which every operator on them comes to Python."""

from typing import Any, TypeVar

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardwright._compat.probes import require

Operator = torch._ops.OpOverload
T = TypeVar("T", bound=torch.Tensor)

READ_SCALAR = torch.ops.aten._local_scalar_dense.default  # what `.item()` and `bool()` become
CAST = torch.ops.aten._to_copy.default
GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
real_tensors = _disable_current_modes  # a context in which no dispatch mode is on
_DATA: Any = vars(torch._C.TensorBase)["data"]


class DispatchMode(TorchDispatchMode):
    """Sees each operator below autocast and autograd, in the backward pass too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes a second


def without_memory(
    kind: type[T], shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device, nbytes: int
) -> T:
    """Returns a tensor of the class that says it is on the device. Native code that takes its address raises."""
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=device, storage_size=nbytes
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_memory_access(error: Exception) -> bool:
    """Whether native code has raised this, on taking the address of such a tensor."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in ("data pointer", "not allocated"))


def take_layout(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Gives one such tensor the shape and strides of another, as an in-place view does."""
    with no_dispatch():
        _DATA.__set__(tensor, other)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` hold for a tensor of another class."""
    vars(tensor)["_is_param"] = True


def storage_identity(tensor: torch.Tensor) -> int:
    """Tells storages apart on the meta device, where all have the address 0."""
    return tensor.untyped_storage()._cdata


def is_faking() -> bool:
    """Whether torch is running operators on its fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def takes_device(operator: Operator) -> bool:
    return any(each.name == "device" and each.kwarg_only for each in operator._schema.arguments)


def writes_to(operator: Operator, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that the operator changes in place."""
    named = zip((each.name for each in operator._schema.arguments), args, strict=False)
    given = {**dict(named), **kwargs}
    return [
        given[each.name]
        for each in operator._schema.arguments
        if each.alias_info and each.alias_info.is_write and each.name in given
    ]


def with_argument(operator: Operator, args: Any, kwargs: dict[str, Any], name: str, value: Any) -> tuple[Any, Any]:
    """Returns the arguments with another value for the one of that name, if it is given."""
    names = (each.name for each in operator._schema.arguments)
    args = tuple(value if each == name else given for each, given in zip(names, args, strict=False))
    return args, {each: value if each == name else given for each, given in kwargs.items()}


def run_backward(loss: torch.Tensor) -> None:
    """As `loss.backward()`, which would run with every `TorchFunctionMode` turned off, also while it recomputes."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def check() -> None:
    class Hollow(torch.Tensor):
        __torch_function__ = NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
            raise AssertionError

    cpu = torch.device("cpu")
    tensor = without_memory(Hollow, (2, 3), (3, 1), 0, torch.float32, cpu, 24)
    take_layout(tensor, without_memory(Hollow, (3, 2), (1, 3), 0, torch.float32, cpu, 24))
    require(tensor.shape == (3, 2) and tensor.device == cpu, "a tensor without memory takes another's layout")
    mark_as_parameter(tensor)
    require(isinstance(tensor, torch.nn.Parameter), "a marked tensor counts as a parameter")
    meta = torch.empty(2, device="meta")
    require(storage_identity(meta) == storage_identity(meta[1:]), "a view on the meta device shares its storage")
    require(writes_to(torch.ops.aten.add_.Tensor, ("a", "b"), {}) == ["a"], "a schema says what is written")
    require(not is_faking(), "no fake mode is on")
    changed = with_argument(torch.ops.aten.add.Tensor, ("a", "b"), {}, "other", "c")
    require(changed == (("a", "c"), {}), "a schema names the arguments")
    weight = torch.ones((), device="cpu", requires_grad=True)
    with torch.enable_grad():
        run_backward(weight * 3)
    require(weight.grad is not None and weight.grad.item() == 3, "the engine runs a backward pass")
