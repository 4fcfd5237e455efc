"""A bitsandbytes 4-bit weight as one run of bytes, which can be cut anywhere and which nothing casts.

The *parts* of a weight are its packed values and the scales of their blocks. With double quantization the scales are
quantized too, and their own scales and offset are two more parts. The *codebooks* say what a 4-bit or 8-bit code stands
for. They are the same for a whole model, so they stay out of the bytes.
"""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from shardwright.distributed.control import digest
from shardwright.log import dtype_text
from shardwright.nested import raw_bytes

Codebook = tuple[float, ...]

_ALIGNMENT = 16  # of each part, for the kernels' vector loads
_LARGE, _LARGE_ALIGNMENT = 1 << 16, 1 << 10  # of a large weight's length, so that up to 64 shards are aligned too
_NESTED_BLOCKSIZE = 256  # the only one that bitsandbytes computes with


def is_four_bit(tensor: object) -> bool:
    """Tells a `Params4bit` without importing bitsandbytes."""
    layers = sys.modules.get("bitsandbytes.nn")
    return layers is not None and isinstance(tensor, layers.Params4bit)


def is_quant_state(value: object) -> bool:
    functional = sys.modules.get("bitsandbytes.functional")
    return functional is not None and isinstance(value, functional.QuantState)


def is_waiting(weight: Any) -> bool:
    """Whether the weight still has its dense values. bitsandbytes quantizes it when it first moves to a device."""
    return weight.quant_state is None and not weight.bnb_quantized


def is_repacked(weight: Any) -> bool:
    """Whether an evaluation on the CPU has given the weight the layout of bitsandbytes' AVX-512 kernel."""
    return bool(getattr(weight.quant_state, "packing_format_for_cpu", False))


def parts_of(tensor: Any) -> list[torch.Tensor]:
    """Returns the tensors that make up a value. Only a quantized 4-bit weight has more than itself."""
    if not is_four_bit(tensor) or tensor.quant_state is None:
        return [tensor]
    return _parts(tensor.data, tensor.quant_state)


def _parts(packed: torch.Tensor, state: Any) -> list[torch.Tensor]:
    if state.nested:
        return [packed, state.absmax, state.state2.absmax, state.offset]
    return [packed, state.absmax]


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, kw_only=True)
class Packing:
    """All that is needed, beside its bytes, to build one 4-bit weight."""

    shape: torch.Size  # of the dense weight
    dtype: torch.dtype  # of the dense weight
    quant_type: str
    blocksize: int
    parts: tuple[Part, ...]
    codebook: Codebook
    nested_codebook: Codebook = ()  # of the scales, under double quantization
    nested_blocksize: int = _NESTED_BLOCKSIZE

    @classmethod
    def of(cls, weight: Any) -> "Packing":
        """Describes a `Params4bit`, and one that is waiting as it will be. It may be on the meta device."""
        if is_waiting(weight):
            return cls._once_quantized(weight)
        state = weight.quant_state
        codebook, nested_codebook = _default_codebooks(state.quant_type)
        if not state.code.is_meta:
            codebook = tuple(state.code.tolist())
            nested_codebook = tuple(state.state2.code.tolist()) if state.nested else ()
        return cls(
            shape=torch.Size(state.shape),
            dtype=state.dtype,
            quant_type=state.quant_type,
            blocksize=state.blocksize,
            parts=tuple(Part(tuple(part.shape), part.dtype) for part in parts_of(weight)),
            codebook=codebook,
            nested_codebook=nested_codebook if state.nested else (),
            nested_blocksize=state.state2.blocksize if state.nested else _NESTED_BLOCKSIZE,
        )

    @classmethod
    def _once_quantized(cls, weight: Any) -> "Packing":
        count, storage = weight.numel(), weight.quant_storage
        blocks = -(-count // weight.blocksize)
        parts = [Part(((count + 1) // 2 // storage.itemsize, 1), storage)]
        if weight.compress_statistics:
            nested_blocks = -(-blocks // _NESTED_BLOCKSIZE)
            parts += [Part((blocks,), torch.uint8), Part((nested_blocks,), torch.float32), Part((), torch.float32)]
        else:
            parts.append(Part((blocks,), torch.float32))
        codebook, nested_codebook = _default_codebooks(weight.quant_type)
        return cls(
            shape=weight.shape,
            dtype=weight.dtype,
            quant_type=weight.quant_type,
            blocksize=weight.blocksize,
            parts=tuple(parts),
            codebook=codebook,
            nested_codebook=nested_codebook if weight.compress_statistics else (),
        )

    @property
    def storage(self) -> torch.dtype:
        return self.parts[0].dtype

    @property
    def is_nested(self) -> bool:
        return bool(self.nested_codebook)

    @property
    def nbytes(self) -> int:
        total = sum(_rounded_up(part.nbytes, _ALIGNMENT) for part in self.parts)
        return _rounded_up(total, _LARGE_ALIGNMENT) if total >= _LARGE else total

    @property
    def kind(self) -> str:
        return f"{self.quant_type} with double quantization" if self.is_nested else self.quant_type

    def __str__(self) -> str:
        return (
            f"{self.kind} of {dtype_text(self.dtype)} {tuple(self.shape)}, in blocks of {self.blocksize}, stored as "
            f"{dtype_text(self.storage)}, with codebook {digest((self.codebook, self.nested_codebook)) % 16**4:04x}"
        )

    def takes(self, weight: Any) -> bool:
        """Whether the weight's bytes can take the place of this one's. Merging an adapter may widen the dense dtype."""
        return is_four_bit(weight) and not is_waiting(weight) and replace(Packing.of(weight), dtype=self.dtype) == self

    def split(self, data: torch.Tensor) -> list[torch.Tensor]:
        """Returns the bytes of each part, as views."""
        pieces, start = [], 0
        for part in self.parts:
            pieces.append(data[start : start + part.nbytes])
            start += _rounded_up(part.nbytes, _ALIGNMENT)
        return pieces

    def to_bytes(self, weight: Any, dense: torch.Tensor | None = None) -> torch.Tensor:
        """Takes a `Params4bit` apart, on its device, and leaves it as it is.

        One that is waiting is quantized for this. With `dense`, those values are, in place of the weight's.
        """
        if dense is None and is_waiting(weight):
            dense = weight.data
        return self.join(parts_of(weight) if dense is None else self._quantize(dense))

    def join(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Returns the bytes of a weight that has these parts."""
        data = torch.zeros(self.nbytes, dtype=torch.uint8, device=parts[0].device)
        for piece, part in zip(self.split(data), parts, strict=True):
            piece.copy_(raw_bytes(part))
        return data

    def _quantize(self, dense: torch.Tensor) -> list[torch.Tensor]:
        from bitsandbytes.functional import quantize_4bit

        packed, state = quantize_4bit(
            dense.to(self.dtype).contiguous(),
            blocksize=self.blocksize,
            compress_statistics=self.is_nested,
            quant_type=self.quant_type,
            quant_storage=self.storage,
        )
        return _parts(packed, state)

    def from_bytes(self, data: torch.Tensor) -> Any:
        """Builds an ordinary `Params4bit` with its `quant_state`, on the bytes' device and in memory of its own."""
        pieces = [piece.clone() for piece in self.split(data.detach())]
        return self.build(pieces, functools.partial(torch.tensor, dtype=torch.float32, device=data.device))

    def build(self, pieces: list[torch.Tensor], place: Callable[[Codebook], torch.Tensor], kind: Any = None) -> Any:
        """Builds a `Params4bit`, or its subclass `kind`, on the pieces' memory. `place` makes a codebook's tensor."""
        from bitsandbytes.functional import QuantState
        from bitsandbytes.nn import Params4bit

        typed = (piece.view(part.dtype).view(part.shape) for piece, part in zip(pieces, self.parts, strict=True))
        packed, scales, *nested = typed
        offset = nested_state = None
        if nested:
            nested_scales, offset = nested
            nested_state = QuantState(
                absmax=nested_scales,
                code=place(self.nested_codebook),
                blocksize=self.nested_blocksize,
                dtype=torch.float32,
            )
        state = QuantState(
            absmax=scales,
            shape=self.shape,
            code=place(self.codebook),
            blocksize=self.blocksize,
            quant_type=self.quant_type,
            dtype=self.dtype,
            offset=offset,
            state2=nested_state,
        )
        return (kind or Params4bit)(
            packed,
            requires_grad=False,
            quant_state=state,
            blocksize=self.blocksize,
            compress_statistics=self.is_nested,
            quant_type=self.quant_type,
            quant_storage=self.storage,
            bnb_quantized=True,
        )

    def state_entries(self, key: str, data: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns what the weight's layer puts in a state dict: `key`, and its `quant_state` under keys below it."""
        weight = self.from_bytes(data)
        below = weight.quant_state.as_dict(packed=True)
        return {key: weight.data, **{f"{key}.{name}": value for name, value in below.items()}}


def weight_in_state(state: Mapping[str, Any], key: str) -> Any:
    """Undoes `Packing.state_entries`. Returns None if the state dict has no `quant_state` below the key."""
    from bitsandbytes.nn import Params4bit

    below = {name.removeprefix(f"{key}."): value for name, value in state.items() if name.startswith(f"{key}.")}
    if "absmax" not in below:
        return None
    return Params4bit.from_prequantized(state[key].detach(), below, device=state[key].device)


@functools.cache
def _default_codebooks(quant_type: str) -> tuple[Codebook, Codebook]:
    from bitsandbytes.functional import create_dynamic_map, get_4bit_type

    with torch.device("cpu"):
        return tuple(get_4bit_type(quant_type, device="cpu").tolist()), tuple(create_dynamic_map().tolist())


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
