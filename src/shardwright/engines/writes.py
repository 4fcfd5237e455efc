"""Tells whether a tensor may have been written to, without reading it and so without waiting for its device.

A tensor's version misses edits through `.data` and by some kernels. So its storage is made copy-on-write, with no
second owner: that costs no memory, and torch takes the mark off before any write. Its private names for that are here.
"""

import copy
import weakref
from typing import Any

import torch

_DATA: Any = vars(torch._C.TensorBase)["data"]
_data_was_used: set[int] = set()  # ids of `_NotesData` tensors


class _NotesData(torch.Tensor):
    """On an accelerator whose allocator has no copy-on-write, a watched tensor notes the use of its `.data`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> torch.Tensor:
        _data_was_used.add(id(self))
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _data_was_used.add(id(self))
        _DATA.__set__(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())


class WriteWatch:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = weakref.ref(tensor), _version(tensor)
        try:
            torch._lazy_clone(tensor)
            self.copy_on_write = True
        except RuntimeError:  # memory that the allocator does not own outright, such as a mapped file's
            self.copy_on_write = False
            if type(tensor) is torch.Tensor and not tensor.is_cpu:
                tensor.__class__ = _NotesData
            _data_was_used.discard(id(tensor))

    def may_have_changed(self, tensor: torch.Tensor) -> bool:
        """`tensor` is what stands in the watched one's place now."""
        if self.tensor() is not tensor or _version(tensor) != self.version:
            return True
        if self.copy_on_write:
            return not torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
        return type(tensor) is not _NotesData or id(tensor) in _data_was_used

    def end(self) -> None:
        if type(tensor := self.tensor()) is _NotesData:
            tensor.__class__ = torch.Tensor  # type: ignore[assignment]


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
