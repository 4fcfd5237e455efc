"""The mesh's dimensions, and shard specs against tensors that number their own elements."""

import pytest
import torch

from shardwright.distributed.mesh import Mesh
from shardwright.distributed.sharding import DimShard, FlatShard, Owned, Replicated
from shardwright.distributed.world import World

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


def test_a_hybrid_mesh_shards_among_neighbours():
    mesh = Mesh(World(rank=5, size=12), shard_size=4)
    assert (mesh.shard.rank, list(mesh.shard.job_ranks)) == (1, [4, 5, 6, 7])
    assert (mesh.replicate.rank, list(mesh.replicate.job_ranks)) == (1, [1, 5, 9])
    assert {(dim.rank, dim.size) for dim in (mesh.job, mesh.data, mesh.loss)} == {(5, 12)}


@hypothesis.settings(max_examples=150, derandomize=True, deadline=None)
@hypothesis.given(st.lists(st.integers(0, 6), max_size=4), st.integers(1, 7), st.data())
def test_the_boxes_of_all_ranks_hold_each_element_once_in_the_order_of_the_local_shard(sizes, ranks, data):
    full = torch.arange(torch.Size(sizes).numel()).view(sizes)
    mesh = Mesh(World(size=ranks), ranks)
    common = {"shape": full.shape, "shards": mesh.shard, "replicas": mesh.replicate}
    offset = data.draw(st.integers(0, 50))
    specs = [
        Replicated.even(full.shape, mesh),
        FlatShard.even(full.shape, mesh),
        FlatShard(**common, partition=(offset + full.numel()) // ranks + 1, offset=offset),
        Owned(**common, owner=offset % ranks),
        *(DimShard(**common, dim=dim) for dim in range(full.dim())),
    ]
    for spec in specs:
        seen = []
        for index in range(spec.shards.size):
            boxes = spec.boxes(index)
            pieces = [full[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in boxes]
            elements = [element for piece in pieces for element in piece.flatten().tolist()]
            assert elements == spec.select(full, index).flatten().tolist()
            assert len(elements) == spec.numel(index) and len(boxes) <= max(2 * full.dim() - 1, 1)
            assert all(box.numel for box in boxes)
            seen += elements
        assert sorted(seen) == list(range(full.numel()))


@pytest.mark.parametrize(
    "shape, ranks, dim",
    [
        ((8, 28672, 4096), 16, 1),
        ((8, 28672, 4096), 8, 0),
        ((50257, 768), 8, 0),  # uneven by one row
        ((3, 5, 8), 4, 2),
        ((3, 5), 4, 0),  # FSDP cuts another dimension only if that comes out even
    ],
)
def test_rows_are_cut_unless_another_dimension_is_more_even(shape, ranks, dim):
    assert DimShard.even(torch.Size(shape), Mesh(World(size=ranks), ranks)).dim == dim
