"""The job's ranks, arranged by what they share. Code asks for the set of ranks that it means.

| dimension | its ranks |
|---|---|
| `job` | are all of them: they agree, fail and save together |
| `data` | each read other samples |
| `loss` | average their losses, and so their gradients |
| `shard` | split one copy of a parameter, or of its optimizer state |
| `replicate` | hold the same shard |

`replicate` and `shard` are the dimensions of the `DeviceMesh`. `data` and `loss` each span both of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwright.distributed.groups import set_timeout
from shardwright.distributed.world import World


@dataclass(frozen=True, kw_only=True)
class MeshDim:
    """One set of ranks, as one of its members sees it."""

    rank: int  # this rank's index among them
    size: int
    job_ranks: Sequence[int]  # each member's rank in the job
    make_group: Callable[[], dist.ProcessGroup | None] = field(repr=False, compare=False)

    @property
    def group(self) -> dist.ProcessGroup:
        """The process group for collectives on the device. It is started at its first use, by all ranks."""
        group = self.make_group()
        assert group is not None, "a tensor that one rank holds alone needs no collective"
        return group


def alone(job_rank: int = 0) -> MeshDim:
    """Returns a dimension of one rank."""
    return MeshDim(rank=0, size=1, job_ranks=(job_rank,), make_group=lambda: None)


class Mesh:
    """Arranges the ranks in groups of `shard_size` neighbours. It starts nothing until a group is asked for."""

    def __init__(self, world: World, shard_size: int = 1) -> None:
        self.world, self.device, self.control, self.is_main = world, world.device, world.control, world.is_main
        copy, shard = divmod(world.rank, shard_size)
        first = world.rank - shard
        self.alone = alone(world.rank)
        self.job = self.data = self.loss = MeshDim(
            rank=world.rank, size=world.size, job_ranks=range(world.size), make_group=lambda: world.group
        )
        self.shard = MeshDim(
            rank=shard,
            size=shard_size,
            job_ranks=range(first, first + shard_size),
            make_group=partial(_group_of, world, shard_size, "shard"),
        )
        self.replicate = MeshDim(
            rank=copy,
            size=world.size // shard_size,
            job_ranks=range(shard, world.size, shard_size),
            make_group=partial(_group_of, world, shard_size, "replicate"),
        )

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self  # a copy of a loader belongs to the same job

    @property
    def device_mesh(self) -> DeviceMesh:
        """torch's form of it. With one copy of the model it has the `shard` dimension alone."""
        return _device_mesh(self.world, self.shard.size)


def _group_of(world: World, shard_size: int, name: str) -> dist.ProcessGroup:
    size = shard_size if name == "shard" else world.size // shard_size
    return world.group if size == world.size else _device_mesh(world, shard_size).get_group(name)


def _device_mesh(world: World, shard_size: int) -> DeviceMesh:
    """Models of one shape share a `DeviceMesh`, since each new one would start process groups of its own."""
    key, kind = (world.group, shard_size), world.device.type
    if key not in world.device_meshes:
        if shard_size == world.size:
            made = DeviceMesh.from_group(world.group, kind, mesh_dim_names=("shard",))
        else:
            made = init_device_mesh(kind, (world.size // shard_size, shard_size), mesh_dim_names=("replicate", "shard"))
        if world.size > 1:
            for group in made.get_all_groups():
                set_timeout(group, world.control.timeout)
        world.device_meshes[key] = made
    return world.device_meshes[key]
