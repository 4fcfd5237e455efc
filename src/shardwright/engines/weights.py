"""One parameter under an engine, and the way from any tensor that stands for it to that record."""

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.utils.weak import WeakIdKeyDictionary

if TYPE_CHECKING:
    from shardwright.engines.base import Engine

Span = tuple[int, int]  # a run of elements, in row-major order


@dataclass(eq=False)
class Weight:
    engine: "Engine"
    index: int
    path: str
    keys: list[str]  # in a state dict; several if it is tied
    shape: torch.Size
    dtype: torch.dtype
    trains: bool  # when it was prepared
    hidden: bool
    param: torch.Tensor  # what `model.parameters()` yields and an optimizer's groups hold
    span: Span  # what this rank keeps of the weight
    operand: torch.Tensor | None  # what this rank's optimizer steps, if anything
    operand_span: Span
    split: bool = False  # other ranks keep the rest of the weight
    split_gradient: bool = False  # and of its gradient

    @property
    def key(self) -> str:
        return self.keys[0]


_weights: WeakIdKeyDictionary = WeakIdKeyDictionary()


def remember(tensor: torch.Tensor, weight: Weight) -> None:
    _weights[tensor] = weakref.ref(weight)


def weight_of(tensor: torch.Tensor) -> Weight | None:
    """The record of a prepared parameter, or of the tensor that it replaced."""
    reference = _weights.get(tensor)
    return reference() if reference else None
