"""Which tensor a view was taken of."""

import torch

from shardwright._compat.probes import require


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the tensor at the root of a chain of views, or None for a tensor that is no view."""
    return tensor._base


def check() -> None:
    root = torch.empty(4, 2, device="cpu")
    require(base_of(root[1:][1:]) is root, "a view of a view names the first tensor as its base")
    require(base_of(root) is None and base_of(root[1:].clone()) is None, "a tensor that is no view has no base")
