"""Goes between a rank's shard of a tensor and the full tensor, in the forward pass and in the backward.

The gradient of a *shard* is the mean over the ranks, as `.grad` is. The gradient of a *full* tensor is this rank's own,
since each rank has used it in its own loss. So the backward of a gather averages.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardwright.distributed.mesh import Mesh, MeshDim
from shardwright.distributed.sharding import DimShard, ShardSpec, Split, SplitShard
from shardwright.engines.full_tensors import average
from shardwright.nested import raw_bytes

_EVERY_RANK = (
    "It is sharded, so every rank must read it, in the same order, also to log it on one. To work with the weights on "
    "one rank, enter `with sw.unsharded(model):` on all ranks."
)


@dataclass(eq=False)
class Layout:
    """How one parameter lies on the ranks. Its gradient, and what is computed from them elementwise, share this."""

    spec: ShardSpec
    mesh: Mesh
    path: str
    own_share: Callable[[torch.Tensor], torch.Tensor]  # of a full tensor's gradient, before the ranks average it
    writes: int = 0  # grows whenever one of those tensors may have changed
    deferring_weight: "weakref.ref[Any] | None" = None  # the parameter's `Weight`, if its reduction may be put off

    @property
    def split(self) -> Split | None:
        return self.spec.split if isinstance(self.spec, SplitShard) else None

    @property
    def sections(self) -> tuple[int, ...]:
        """Those of a fused projection, whose shards hold other elements than a DTensor's placements say."""
        split = self.split
        return split.sections if split and len(split.sections) > 1 else ()

    def wait_for_all_ranks(self, action: str) -> None:
        """A collective does not say what it is for, so one that a rank starts alone would pair with another."""
        self.mesh.control.barrier(f"{action} {self.path}", hint=_EVERY_RANK)

    def gather(self, shard: torch.Tensor) -> torch.Tensor:
        """Returns the full tensor on the rank's device, outside autograd."""
        self.wait_for_all_ranks("a read of")
        return all_gather(shard, self.spec, self.mesh)

    def mean_shard(self, full: torch.Tensor) -> torch.Tensor:
        """Returns this rank's shard of the mean of the ranks' full tensors."""
        self.wait_for_all_ranks("the averaging of a gradient of")
        return mean_shard(full, self.spec, self.mesh)

    def stack(self, partial: torch.Tensor, ranks: MeshDim | None = None) -> torch.Tensor:
        """Returns what each shard's rank has computed, along a new first dimension. Gradients flow through it."""
        ranks = ranks or self.spec.shards
        shape = torch.Size((ranks.size, *partial.shape))
        return Gather.apply(partial[None], DimShard(shape=shape, shards=ranks, replicas=self.mesh.alone, dim=0), self)

    def has_empty_shards(self) -> bool:
        return self.spec.numel(self.spec.shards.size - 1) == 0


def all_gather(shard: torch.Tensor, spec: ShardSpec, mesh: Mesh) -> torch.Tensor:
    if not isinstance(spec, DimShard):
        return _all_gather_boxes(shard, spec, mesh)
    count, size = spec.shards.size, spec.shape[spec.dim]
    rows = shard.detach().movedim(spec.dim, 0)
    with torch.inference_mode(False), torch.no_grad():
        parts = torch.empty(count, -(-size // count), *rows.shape[1:], dtype=rows.dtype, device=mesh.device)
        mine = parts[0] if count == 1 else torch.empty_like(parts[0])
        mine[: len(rows)] = rows
        if count > 1:
            dist.all_gather([raw_bytes(part) for part in parts], raw_bytes(mine), spec.shards.group)
        return parts.flatten(0, 1)[:size].movedim(0, spec.dim).contiguous()


def _all_gather_boxes(shard: torch.Tensor, spec: ShardSpec, mesh: Mesh) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        parts = torch.empty(spec.shards.size, spec.padded_numel, dtype=shard.dtype, device=mesh.device)
        mine = torch.empty_like(parts[0])
        mine[: shard.numel()] = shard.detach().reshape(-1)
        dist.all_gather([raw_bytes(part) for part in parts], raw_bytes(mine), spec.shards.group)
        full = parts.new_empty(spec.shape)
        for index, part in enumerate(parts):
            spec.put(full, part[: spec.numel(index)], index)
        return full


def mean_shard(full: torch.Tensor, spec: ShardSpec, mesh: Mesh) -> torch.Tensor:
    mean = full.detach().to(mesh.device, copy=True)
    average([mean], mesh)
    return spec.select(mean).clone(memory_format=torch.contiguous_format)


class Gather(torch.autograd.Function):
    """Puts a full tensor together from plain shards."""

    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, spec: DimShard, layout: Layout) -> torch.Tensor:
        ctx.spec, ctx.layout, ctx.device = spec, layout, shard.device
        return all_gather(shard, spec, layout.mesh)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.layout.wait_for_all_ranks("the backward pass through a read of")
        return mean_shard(ctx.layout.own_share(gradients[0]), ctx.spec, ctx.layout.mesh).to(ctx.device), None, None
