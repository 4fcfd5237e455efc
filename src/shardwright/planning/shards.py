"""Chooses shard specs, for the memory plan and for the placement alike."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from shardwright.distributed.mesh import Mesh
from shardwright.distributed.sharding import EVEN_ENOUGH, ShardSpec, Split, SplitShard
from shardwright.paths import display_path
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.tensor_info import TensorInfo


@dataclass(frozen=True, kw_only=True)
class TensorClass:
    """Tensors that are sharded alike and cost the same. A model has few such classes, however many layers."""

    shape: torch.Size
    itemsize: int
    trains: bool
    state: float  # bytes of optimizer state for each byte of the tensor
    shardable: bool
    any_dim: bool  # its optimizer is right on any shard, or gets whole tensors; the others' are right on rows alone
    split: Split | None = None


def can_replace_with_shard(info: TensorInfo) -> bool:
    """A parameter that a list also points at must stay the object it is, so every rank keeps it whole."""
    is_integer = not (info.dtype.is_floating_point or info.dtype.is_complex or info.format.packable)
    if is_integer and torch.__version__ < "2.13":
        return False  # there FSDP makes each shard require gradients at first, which integers cannot
    return info.kind == "parameter" and not info.aliased and len(info.shape) > 0 and info.shape.numel() > 0


def sharding_obstacle(info: TensorInfo, capabilities: Capabilities) -> str | None:
    """Says why an engine that shards parameters cannot take this one in its format."""
    if info.format.shardable:
        return None
    if not (info.format.packable and capabilities.gathers_by_block):
        return f"{display_path(info.path)} is {info.format.name}, and cannot be split"
    if info.trains:
        return f"{display_path(info.path)} is a 4-bit weight that requires gradients, which it cannot get; freeze it"
    return None


def class_of(info: TensorInfo) -> TensorClass:
    requirements = info.requirements
    return TensorClass(
        shape=torch.Size([info.four_bit.nbytes]) if info.four_bit else info.shape,
        itemsize=1 if info.four_bit else info.dtype.itemsize,
        trains=info.trains,
        state=requirements.state if requirements else 0,
        shardable=can_replace_with_shard(info),
        any_dim=requirements is None or requirements.elementwise or requirements.takes_owners,
        split=info.split,
    )


def count_classes(infos: Iterable[TensorInfo]) -> Counter[TensorClass]:
    return Counter(map(class_of, infos))


def choose_specs(classes: Counter[TensorClass], capabilities: Capabilities, mesh: Mesh) -> dict[TensorClass, ShardSpec]:
    """Returns the spec of each class that can be sharded.

    Cutting an inner dimension costs a copy after each all-gather. So it is done only where the leading ones would give
    some rank more than its even share of the whole model.
    """
    sharding = capabilities.param_sharding

    def spec_of(each: TensorClass, cut: Callable[[torch.Size, Mesh], ShardSpec]) -> ShardSpec:
        if each.split is None or mesh.tensor.size == 1 or not capabilities.uses_dtensors:
            return cut(each.shape, mesh)
        part = cut(each.split.part_shape(each.shape, mesh.tensor.size), mesh)
        return SplitShard.of(each.shape, each.split, part, mesh)

    specs = {each: spec_of(each, sharding.leading) for each in classes if each.shardable}
    largest = sum(spec.padded_numel * each.itemsize * classes[each] for each, spec in specs.items())
    even = sum(each.shape.numel() * each.itemsize * classes[each] / spec.shards.size for each, spec in specs.items())
    if largest > EVEN_ENOUGH * even:
        specs |= {each: spec_of(each, sharding.even) for each in specs if each.any_dim}
    return specs
