"""Fits the sizes in a pair's code to a rank's part, where the code takes them from its whole input."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape)
_RESHAPES_AS = (torch.Tensor.view_as, torch.Tensor.reshape_as)
_SPLITS = (torch.Tensor.split, torch.split)


class LocalShapes(TorchFunctionMode):
    """Changes two kinds of call, both of which would fail on a rank's part.

    A reshape to `ranks` times the tensor's elements gets fewer heads, or a smaller width. A split of a fused column's
    output into its whole `sections` gets a rank's share of each.
    """

    def __init__(self, ranks: int, sections: Collection[tuple[int, ...]]) -> None:
        super().__init__()
        self.ranks, self.fused = ranks, [each for each in sections if len(each) > 1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) > 1:
            if function in _RESHAPES or function in _RESHAPES_AS:
                shape = args[1].shape if function in _RESHAPES_AS else args[1]
                shape = shape if isinstance(shape, Sequence) else args[1:]
                if not isinstance(shape[0] if shape else None, torch.dtype) and self._is_whole(args[0], shape):
                    return args[0].reshape(self._fitted(args[0].shape, shape))
            elif function in _SPLITS:
                args = (args[0], self._sizes(args[0], args[1]), *args[2:])
        return function(*args, **(kwargs or {}))

    def _is_whole(self, tensor: torch.Tensor, shape: Sequence[int]) -> bool:
        return tensor.numel() > 0 and math.prod(shape) == tensor.numel() * self.ranks

    def _fitted(self, given: Sequence[int], wanted: Sequence[int]) -> list[int]:
        """Of the dimensions that change, a merge ends with the width, and in a cut the heads precede their size."""
        start, stop, shared = 0, len(wanted), min(len(given), len(wanted))
        while start < shared and given[start] == wanted[start]:
            start += 1
        while start + len(wanted) - stop < shared and given[stop - len(wanted) - 1] == wanted[stop - 1]:
            stop -= 1
        changed = list(range(start, stop))[::-1]
        if len(wanted) > len(given) and stop == len(wanted):
            changed = changed[1:]
        dim = next((dim for dim in changed if wanted[dim] % self.ranks == 0), None)
        return [size // self.ranks if index == dim else size for index, size in enumerate(wanted)]

    def _sizes(self, tensor: torch.Tensor, sizes: Any) -> Any:
        for sections in self.fused:
            asked = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * len(sections)
            if asked == sections and tensor.shape[-1] * self.ranks == sum(sections):
                return [size // self.ranks for size in sections]
        return sizes
