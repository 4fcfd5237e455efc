"""The batch size of an example, and the same example at another."""

from typing import Any

import torch

from shardwright.nested import map_tensors, tensors_in


def batch_size_of(example: Any) -> int | None:
    """Returns the first dimension of its first tensor, if most of the others have that too."""
    sizes = [len(tensor) for tensor in tensors_in(example, objects=True) if tensor.dim()]
    return sizes[0] if sizes and 2 * sizes.count(sizes[0]) > len(sizes) else None


def resized(example: Any, size: int) -> Any:
    """Returns its first samples, or its first one many times over, which takes no memory."""
    own = batch_size_of(example)

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.dim() or len(tensor) != own:
            return tensor
        return tensor[:size] if size <= len(tensor) else tensor[:1].expand(size, *tensor.shape[1:])

    return map_tensors(example, resize, objects=True)
