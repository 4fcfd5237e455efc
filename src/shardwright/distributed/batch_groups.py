"""Keeps the ranks of a batch group alike: the mesh of a layout, and one set of random streams for each group."""

import functools
from typing import TypeVar

from shardwright.distributed import rng
from shardwright.distributed.layout import Layout, job_layout, set_layout
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import World

T = TypeVar("T")
WHEN_KNOWN = "read after the model's prepare() unless the launcher has the option"  # for errors that advise data_rank


def layout_of(mesh: Mesh) -> Layout:
    return Layout(context=mesh.context.size, tensor=mesh.tensor.size)


def fsdp_only(mesh: Mesh) -> str:
    """Returns the line that an error adds where it advises another engine, which is empty without batch groups."""
    return f"With an engine other than 'fsdp', also remove {layout_of(mesh).names}." if mesh.batch.size > 1 else ""


@functools.lru_cache(maxsize=1)
def data_mesh(world: World, layout: Layout) -> Mesh:
    """Returns a mesh for data, which shards no parameter."""
    return Mesh(world, context=layout.context, tensor=layout.tensor)


def job_mesh(world: World) -> Mesh:
    """Returns the mesh of the job's layout."""
    return data_mesh(world, job_layout(world.size))


def from_first_in_group(value: T, mesh: Mesh, place: str) -> T:
    """Returns the value of the first rank in this rank's batch group. Every rank calls it."""
    if mesh.batch.size == 1:
        return value
    values = mesh.control.gather(place, [value] if mesh.batch.rank == 0 else [])
    return values[mesh.batch.job_ranks[0]][0]


def share_streams(mesh: Mesh, place: str) -> None:
    """Gives the ranks of each batch group their first rank's random streams. Every rank calls it."""
    if mesh.batch.size > 1:
        rng.restore(from_first_in_group(rng.capture(mesh.device), mesh, place), mesh.device)
        rng.note_shared(mesh.device)


def adopt_layout(mesh: Mesh) -> None:
    """Makes the mesh's layout the job's, as `prepare` ends. Every rank calls it."""
    set_layout(layout_of(mesh))
    share_streams(mesh, "prepare()")
