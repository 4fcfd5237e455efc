"""The memory that a rank needs for weights, gradients and optimizer state."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from shardwright.planning.plan import Memory, TensorPlan, span_of
from shardwright.planning.traits import Traits


@dataclass(frozen=True)
class Kind:
    """Tensors that cost the same. A model has few kinds, however many layers."""

    shape: torch.Size
    itemsize: int
    trains: bool
    state: float
    splits: bool


def can_split(tensor: TensorPlan) -> bool:
    """A weight that a list also points at must stay the object it is, so every rank keeps it whole."""
    found = tensor.found
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex) and torch.__version__ < "2.13":
        return False  # there FSDP makes each shard require gradients at first, which integers cannot
    return found.kind == "parameter" and not found.loose and len(tensor.shape) > 0 and tensor.shape.numel() > 0


def census(tensors: Iterable[TensorPlan]) -> Counter[Kind]:
    return Counter(
        Kind(t.shape, t.dtype.itemsize, t.trains, t.needs.state if t.needs else 0, can_split(t)) for t in tensors
    )


def memory_of(kinds: Counter[Kind], traits: Traits, shards: int, offload: str | None) -> Memory:
    weights = gradients = state = host = 0.0
    for kind, count in kinds.items():
        whole = kind.shape.numel() * kind.itemsize * count
        if traits.weights:
            share = span_of(kind.shape, traits.weights if kind.splits else None, 0, shards)[1] * kind.itemsize * count
        else:
            share = whole if traits.operands == "all" else whole // shards
        weight = share if traits.weights else whole
        gradient = (share if traits.shards_gradients else whole) * kind.trains
        if offload == "all" and kind.splits:
            host += weight + gradient + share * kind.state
            continue
        weights, gradients = weights + weight, gradients + gradient
        if offload:
            host += share * kind.state
        else:
            state += share * kind.state
    return Memory(int(weights), int(gradients), int(state), int(host))
