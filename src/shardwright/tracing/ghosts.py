"""A *ghost* is a tensor with a shape, a dtype and a device, and no memory.

Models branch on masks and positions, so a small ghost that depends on no weight also has its *value*, on the host.
torch's fake tensors would not do: they have no such values, and libraries take other paths when they see one.
"""

from typing import Any, NamedTuple, NoReturn

import torch

from shardwright._compat.dispatch import NO_TORCH_FUNCTION, take_layout, without_memory
from shardwright.errors import ShardwrightError
from shardwright.nested import map_tensors
from shardwright.tracing.ledger import Entry, Ledger

LARGEST_VALUE = 1 << 24  # bytes


class Untraceable(Exception):
    """The code needs more of a tensor than its shape."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    nbytes: int  # of the whole storage

    @classmethod
    def of(cls, tensor: torch.Tensor, device: torch.device) -> "Layout":
        offset, nbytes = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, device, nbytes)

    @classmethod
    def dense(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> "Layout":
        strides, count = [], 1
        for size in reversed(shape):
            strides.append(count)
            count *= max(size, 1)
        return cls(tuple(shape), tuple(strides[::-1]), 0, dtype, device, torch.Size(shape).numel() * dtype.itemsize)

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Allocation:
    """The storage that a ghost shares with its views. It is in the ledger until the last of them is gone."""

    __slots__ = ("entry", "is_made_up", "is_narrowable", "ledger", "values")

    def __init__(self, ledger: Ledger | None = None, nbytes: int = 0) -> None:
        self.ledger = ledger
        self.entry: Entry | None = ledger.allocate(nbytes) if ledger else None
        self.values: torch.UntypedStorage | None = None
        self.is_made_up = False  # its values stand for some that depend on weights
        self.is_narrowable = False  # a weight that autocast narrows at every use

    def release(self) -> None:
        if self.ledger and self.entry:
            self.ledger.free(self.entry)

    __del__ = release


class Ghost(torch.Tensor):
    form: Layout
    allocation: Allocation

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def make(form: Layout, allocation: Allocation) -> "Ghost":
        ghost = without_memory(Ghost, *form)
        ghost.form, ghost.allocation = form, allocation
        return ghost

    def become(self, form: Layout) -> None:
        take_layout(self, Ghost.make(form, self.allocation))
        self.form = form

    def known_value(self) -> torch.Tensor | None:
        return None if self.allocation.values is None else self.form.over(self.allocation.values)

    def learn(self, value: torch.Tensor) -> None:
        """Gives a new ghost its value."""
        storage = torch.zeros(self.form.nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        self.form.over(storage).copy_(value)
        self.allocation.values = storage

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only a ghost that has outlived its trace gets here, as from a cache of masks outside the model."""
        args, kwargs = map_tensors((args, kwargs or {}), _embodied)
        return operator(*args, **kwargs)

    def tolist(self) -> Any:
        return [each.tolist() for each in self.unbind()] if self.dim() else self.item()

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise Untraceable("it calls numpy()")

    def data_ptr(self) -> NoReturn:
        raise Untraceable("it gives a tensor's address to native code")

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={self.form.shape}, dtype={self.dtype})"


def _embodied(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Ghost):
        return tensor
    value = tensor.known_value()
    if value is None or tensor.allocation.is_made_up:
        raise ShardwrightError(
            "this tensor has no values: a hook or a cache outside the model has kept it since example= was traced.",
            "Clear that cache after prepare(), or register the hook after it.",
        )
    return value.to(tensor.device)


def ghost_of(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, ledger: Ledger | None = None) -> Ghost:
    """Returns a ghost with the tensor's value if that is small. With a ledger, it counts as an allocation."""
    form = Layout.dense(tensor.shape, dtype, device)
    ghost = Ghost.make(form, Allocation(ledger, form.nbytes))
    if form.nbytes <= LARGEST_VALUE and not tensor.is_meta and tensor.layout == torch.strided:
        ghost.learn(tensor.detach())
    return ghost
