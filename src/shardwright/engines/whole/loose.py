"""A model's tensors that no engine shards, through an `unsharded` block: buffers, and plain tensors in attributes."""

import torch
from torch import nn

from shardwright._compat.modules import buffer_table, non_persistent_names
from shardwright._compat.tensors import version_of
from shardwright.distributed.mesh import Mesh
from shardwright.engines.whole.structure import Attribute, Structure
from shardwright.loading.place import set_data


class Visit:
    """Has tensors on another device for a while. Each stays the same object, and returns to the memory that it had."""

    def __init__(self) -> None:
        self.homes: dict[torch.Tensor, torch.Tensor] = {}

    def move(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        for tensor in tensors:
            if tensor.device != device and tensor.is_leaf and not tensor.is_meta:
                self.homes.setdefault(tensor, tensor.data)
                set_data(tensor, tensor.data.to(device))

    def end(self) -> None:
        while self.homes:
            tensor, home = self.homes.popitem()
            fits = (tensor.shape, tensor.dtype) == (home.shape, home.dtype)
            set_data(tensor, home.copy_(tensor.data) if fits else tensor.data.to(home.device))


class BufferWatch:
    """Tells which modules' buffers were replaced or written to. It leaves the engine's own marks on them alone."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.found: dict[Attribute, tuple[torch.Tensor, int, torch.device]] = {}

    def add(self) -> None:
        """Takes up the buffers of the modules that the structure has gained."""
        for number, module in enumerate(self.structure.modules):
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                self.found.setdefault((number, name), (buffer, version_of(buffer), buffer.device))

    def _get(self, key: Attribute) -> torch.Tensor | None:
        return buffer_table(self.structure.modules[key[0]]).get(key[1])

    def changed_modules(self) -> set[int]:
        """A module's buffers go together, since batch norm's kernel counts no version for its statistics."""
        return {
            key[0]
            for key, (buffer, version, _) in self.found.items()
            if self._is_persistent(key) and (self._get(key) is not buffer or version_of(buffer) != version)
        }

    def _is_persistent(self, key: Attribute) -> bool:
        return key[1] not in non_persistent_names(self.structure.modules[key[0]])

    def bring_home(self) -> None:
        """Undoes a `model.cpu()`, which replaces buffers."""
        for (number, name), (_, _, device) in self.found.items():
            if (buffer := self._get((number, name))) is not None and buffer.device != device:
                buffer_table(self.structure.modules[number])[name] = buffer.to(device)

    def follow_main(self, numbers: set[int], mesh: Mesh) -> None:
        """Gives every rank rank 0's persistent buffers of these modules. All ranks call it."""
        keys = [key for key in self.found if key[0] in numbers and self._is_persistent(key)]
        mine = {key: buffer for key in keys if (buffer := self._get(key)) is not None}
        theirs = mesh.control.broadcast({k: v.detach().to("cpu", copy=True) for k, v in mine.items() if mesh.is_main})
        if mesh.is_main:
            return
        for key, value in theirs.items():
            buffer = mine.get(key)
            if buffer is not None and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
                buffer.data.copy_(value)
            else:
                buffer_table(self.structure.modules[key[0]])[key[1]] = value.to(mesh.device)


def plain_tensors(part: nn.Module) -> list[torch.Tensor]:
    """Returns the part's buffers, and the tensors that its modules hold as attributes."""
    attributes = (value for module in part.modules() for value in vars(module).values())
    return [*part.buffers(), *(value for value in attributes if type(value) is torch.Tensor)]
