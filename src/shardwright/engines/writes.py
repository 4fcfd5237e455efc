"""Tells whether a tensor may have been written to, without reading it and so without waiting for its device.

A tensor's version misses edits through `.data` and by some kernels, so its storage is also marked copy-on-write. On an
accelerator whose allocator cannot do that, the tensor notes the use of its `.data`.
"""

import weakref

import torch

from shardwright._compat.tensors import NotesData, is_copy_on_write, mark_copy_on_write, version_of


class WriteWatch:
    """Watches one tensor from now on."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = weakref.ref(tensor), version_of(tensor)
        self.copy_on_write = mark_copy_on_write(tensor)
        if not self.copy_on_write:
            if type(tensor) is torch.Tensor and not tensor.is_cpu:
                tensor.__class__ = NotesData
            NotesData.used.discard(id(tensor))

    def may_have_changed(self, tensor: torch.Tensor) -> bool:
        """`tensor` is what stands in the watched one's place now."""
        if self.tensor() is not tensor or version_of(tensor) != self.version:
            return True
        if self.copy_on_write:
            return not is_copy_on_write(tensor)
        return type(tensor) is not NotesData or id(tensor) in NotesData.used

    def end(self) -> None:
        if type(tensor := self.tensor()) is NotesData:
            tensor.__class__ = torch.Tensor  # type: ignore[assignment]
