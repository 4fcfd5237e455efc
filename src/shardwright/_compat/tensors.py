"""A tensor's version counter and copy-on-write mark, the foreach kernels, and swapping a tensor's contents."""

import copy
import weakref
from typing import Any

import torch

from shardwright._compat.probes import require

TORCH_EXTENSION = torch._C.__file__  # the shared library through which torch's OpenMP can be reached
_DATA: Any = vars(torch._C.TensorBase)["data"]


def version_of(tensor: torch.Tensor) -> int:
    """Returns the count of in-place operators on the tensor and its views. An inference tensor has none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Marks the storage, which costs no memory, and which torch undoes before any write. Returns whether it could."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # memory that the allocator does not own outright, such as a mapped file's
        return False
    return True


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


class NotesData(torch.Tensor):
    """A plain tensor that notes each use of its `.data`, through which writes count no version."""

    used: "set[int]" = set()  # noqa: RUF012  # the tensors' ids
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> torch.Tensor:
        NotesData.used.add(id(self))
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        NotesData.used.add(id(self))
        _DATA.__set__(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """As `torch.utils.swap_tensors`, but each keeps its class and attributes, and may be weakly referenced."""
    torch._C._swap_tensor_impl(tensor, other)


def multiply_each_(tensors: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    """Multiplies them in place, in one kernel. torch's public clipping takes parameters, not their gradients."""
    torch._foreach_mul_(tensors, factor)


def norm_of_each(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Returns their norms, summed in `dtype`. `get_total_norm` would sum 16-bit gradients in 16 bits."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def uncoalesced_entries(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a sparse tensor's indices and values, without the wait for the device that coalescing takes."""
    return sparse._indices(), sparse._values()


def check() -> None:
    tensor = torch.ones(2, device="cpu")
    before = version_of(tensor)
    multiply_each_([tensor], 3.0)
    require(tensor.tolist() == [3, 3] and version_of(tensor) > before, "an in-place operator counts a version")
    require(norm_of_each([tensor.bfloat16()], 1, torch.float32)[0].item() == 6, "a foreach norm is the norm")
    require(mark_copy_on_write(tensor) and is_copy_on_write(tensor), "a lazy clone marks its source")
    tensor.data.add_(1)
    require(not is_copy_on_write(tensor), "a write through .data takes the copy-on-write mark off")
    meta = torch.empty(2, device="meta")
    reference = weakref.ref(meta)
    swap_contents(meta, tensor)
    require(reference() is meta and meta.tolist() == [4, 4], "a tensor keeps its identity when it is swapped")
    require(uncoalesced_entries(meta.to_sparse())[1].tolist() == [4, 4], "a sparse tensor gives its values")
