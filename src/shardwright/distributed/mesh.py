"""The job's ranks, arranged by what they share. Code asks for the set of ranks that it means.

| dimension | its ranks |
|---|---|
| `job` | are all of them: they agree, fail and save together |
| `batch` | get the same batch: `context` × `tensor` neighbours |
| `context` | split that batch's sequence |
| `tensor` | split the layers that it runs through |
| `data` | each read other samples: one from every `batch` |
| `loss` | average their gradients: `data` × `context` |
| `shard` | are those of `loss` that split one copy of a parameter, or of its optimizer state |
| `replicate` | hold the same shard of a parameter that `tensor` does not split |
| `model` | hold one copy of the model between them: `shard` × `tensor` neighbours |
| `copies` | hold the same shard of a parameter that `tensor` splits: one from every `model` |

A rank's number is `(data * context size + context) * tensor size + tensor`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwright.distributed.groups import backend_for, default_group_serves, set_timeout
from shardwright.distributed.world import DEFAULT_TIMEOUT, World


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
    """Arranges the ranks. It starts nothing until a group is asked for."""

    def __init__(self, world: World, shard_size: int = 1, context: int = 1, tensor: int = 1) -> None:
        self.world, self.device, self.control, self.is_main = world, world.device, world.control, world.is_main
        self._shape = (world.size // (shard_size * tensor), shard_size, tensor)
        self.alone = alone(world.rank)
        self.job = self._strided(world.size, 1)
        self.batch = self._strided(context * tensor, 1)
        self.context = self._strided(context, tensor)
        self.tensor = self._strided(tensor, 1, "tensor")
        self.data = self._strided(world.size // (context * tensor), context * tensor)
        self.loss = self._strided(world.size // tensor, tensor)
        self.shard = self._strided(shard_size, tensor, "shard")
        if tensor == 1:
            self.replicate = self._strided(world.size // shard_size, shard_size, "replicate")
            self.model, self.copies = self.shard, self.replicate
        else:
            self.replicate = self._with_equal(lambda rank: rank // tensor % shard_size)
            self.model = self._strided(shard_size * tensor, 1) if shard_size > 1 else self.tensor
            self.copies = self._strided(self._shape[0], shard_size * tensor, "replicate")

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self  # a copy of a loader belongs to the same job

    @property
    def device_mesh(self) -> DeviceMesh:
        """FSDP's form of it: `replicate` and `shard`, or with one copy of the model `shard` alone."""
        full = _device_mesh(self.world, self._shape)
        if self.tensor.size == 1:
            return full
        return full["shard"] if full.ndim == 2 else full["replicate", "shard"]

    @property
    def full_mesh(self) -> DeviceMesh:
        """`device_mesh`, with `tensor` as a last dimension if there is one. The script's DTensors all lie on it."""
        return _device_mesh(self.world, self._shape)

    @property
    def tensor_mesh(self) -> DeviceMesh:
        """The form that torch's tensor-parallel styles take."""
        return _device_mesh(self.world, self._shape)["tensor"]

    def _strided(self, size: int, stride: int, name: str | None = None) -> MeshDim:
        """Returns the `size` ranks around this one that are `stride` apart. `name` is theirs in the `DeviceMesh`."""
        world = self.world
        index = world.rank // stride % size
        first = world.rank - index * stride
        if name and size > 1:
            make = partial(_named_group, world, self._shape, name, size)
        else:
            make = partial(_group, world, partial(_place_in_stride, size, stride), (size, stride), size)
        return MeshDim(rank=index, size=size, job_ranks=range(first, first + size * stride, stride), make_group=make)

    def _with_equal(self, key: Callable[[int], Hashable]) -> MeshDim:
        """Returns the ranks whose key is this one's."""
        world = self.world
        keys = tuple(map(key, range(world.size)))
        ranks = tuple(rank for rank, theirs in enumerate(keys) if theirs == keys[world.rank])
        make = partial(_group, world, keys.__getitem__, keys, len(ranks))
        return MeshDim(rank=ranks.index(world.rank), size=len(ranks), job_ranks=ranks, make_group=make)


def _place_in_stride(size: int, stride: int, rank: int) -> tuple[int, int]:
    return rank // (size * stride), rank % stride


def _group(world: World, key: Callable[[int], Hashable], label: Hashable, size: int) -> dist.ProcessGroup:
    """Starts a group for each set of ranks with an equal key, once for each `label`, and returns this rank's."""
    if size == world.size:
        return world.group
    if (world.group, label) not in world.subgroups:
        members: dict[Hashable, list[int]] = {}
        for rank in range(world.size):
            members.setdefault(key(rank), []).append(rank)
        kind, timeout = world.device.type, world.control.timeout or DEFAULT_TIMEOUT
        backend = None if default_group_serves(kind) else backend_for(kind)
        own, _ = dist.new_subgroups_by_enumeration(list(members.values()), timedelta(seconds=timeout), backend)
        set_timeout(own, timeout)
        world.subgroups[world.group, label] = own
    return world.subgroups[world.group, label]


def _named_group(world: World, shape: tuple[int, int, int], name: str, size: int) -> dist.ProcessGroup:
    return world.group if size == world.size else _device_mesh(world, shape).get_group(name)


def _device_mesh(world: World, shape: tuple[int, int, int]) -> DeviceMesh:
    """Models of one shape share a `DeviceMesh`, since each new one would start process groups of its own."""
    key, kind = (world.group, shape), world.device.type
    if key not in world.device_meshes:
        sizes = dict(zip(("replicate", "shard", "tensor"), shape, strict=True))
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
        if len(sizes) == 1:
            made = DeviceMesh.from_group(world.group, kind, mesh_dim_names=("shard",))
        else:
            made = init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        if world.size > 1:
            for group in made.get_all_groups():
                set_timeout(group, world.control.timeout)
        world.device_meshes[key] = made
    return world.device_meshes[key]
