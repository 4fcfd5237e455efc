"""Makes random fp32 weights of any size, in little memory and in layouts that torch's products accept."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from shardwright._compat.subclasses import name_of, subclasses_disabled

LARGE = 1 << 22  # elements. A larger weight gets no gradient, which would be as large as the real one.
_ALIGNMENT = 4  # elements, so the 16 bytes that a grouped product wants between its matrices
_PERIOD = 65521  # a prime, so that the rows of a matrix that repeats this many values still differ


class Maker:
    """Draws values from a random stream of its own."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(seed)
        self.stacks: dict[torch.Size, torch.Tensor] = {}

    def tensor(self, shape: torch.Size) -> torch.Tensor:
        """A matrix's rows are overlapping windows on one short vector."""
        if self.device.type == "meta":
            return torch.empty(shape, dtype=torch.float32, device=self.device)
        if len(shape) < 2:
            return 1 + self._normal(shape.numel()).view(shape) / 8
        scale = math.sqrt(max(shape[-1], 1))
        if len(shape) > 2:
            return self._stack(shape, scale)
        matrix = (self._normal(sum(shape)) / scale).as_strided(shape, (1, 1))
        return matrix.as_subclass(Hankel) if shape.numel() > LARGE else matrix

    def _stack(self, shape: torch.Size, scale: float) -> torch.Tensor:
        """A grouped product, as of experts, takes only dense matrices. They overlap each other, in all layers."""
        if shape not in self.stacks:
            length = shape[-2:].numel() + _ALIGNMENT * sum(shape[:-2])
            self.stacks[shape] = (self._normal(min(length, _PERIOD)) / scale).repeat(math.ceil(length / _PERIOD))
        return self.stacks[shape].as_strided(shape, (*[_ALIGNMENT] * (len(shape) - 2), shape[-1], 1))

    def _normal(self, length: int) -> torch.Tensor:
        return torch.randn(length, generator=self.generator, dtype=torch.float32, device="cpu").to(self.device)


class Hankel(torch.Tensor):
    """A matrix whose element (i, j) is a vector's element i + j.

    torch would copy it whole for each product. That product is a correlation with the vector, which an FFT computes.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented
        with subclasses_disabled():
            compute = _linear if name_of(function) == "linear" else function
            result = compute(*args, **(kwargs or {}))
            is_view = type(result) is torch.Tensor and result.stride() == (1, 1) and result.numel() > LARGE
            return result.as_subclass(cls) if is_view else result


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    fits = input.dtype == weight.dtype and input.shape[-1:] == weight.shape[1:] and input.numel() > 0
    if not (fits and isinstance(weight, Hankel) and weight.stride() == (1, 1)):
        return F.linear(input, weight, bias)
    product = correlate(input, weight)
    return product if bias is None else product + bias


def correlate(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns `input @ weight.T` for a weight whose strides are (1, 1)."""
    length = sum(weight.shape) - 1
    padded = 1024 * math.ceil(length / 1024)  # since a length with large prime factors is slow
    vector = weight.as_strided((length,), (1,)).cpu()  # not every accelerator has complex numbers
    # Inside a dispatch mode, the lazy `conj()` would be ignored.
    spectrum = torch.fft.rfft(vector, padded) * torch.fft.rfft(input.cpu(), padded).conj_physical()
    return torch.fft.irfft(spectrum, padded)[..., : len(weight)].contiguous().to(input.device)
