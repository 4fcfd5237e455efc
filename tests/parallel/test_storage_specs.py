"""The shard spec of a split parameter and its stored form, on meshes of any size and with no ranks."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from shardwright.checkpoint import tiling
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.sharding import DimShard, Split, SplitShard

SPLITS = [
    ((24, 4), Split(0, (24,))),
    ((24, 6), Split(0, (12, 6, 6))),
    ((12,), Split(0, (6, 6))),
    ((1, 12), Split(1, (12,))),
    ((5, 24), Split(1, (12, 6, 6))),
]
MESHES = [(1, 1, 2), (1, 2, 2), (2, 2, 2), (1, 5, 3), (2, 8, 3)]  # copies, shard size, tensor


def meshes(copies, shard_size, tensor):
    size = copies * shard_size * tensor
    worlds = (SimpleNamespace(rank=rank, size=size, device=None, control=None, is_main=False) for rank in range(size))
    return [Mesh(world, shard_size, tensor=tensor) for world in worlds]


def spec_on(mesh, shape, split, cut):
    return SplitShard.of(torch.Size(shape), split, cut(split.part_shape(shape, mesh.tensor.size), mesh), mesh)


@pytest.mark.parametrize("sizes", MESHES)
def test_a_rank_holds_fsdps_chunk_of_its_part_of_every_section(sizes):
    for (shape, split), cut in itertools.product(SPLITS, [DimShard.leading, DimShard.even]):
        full = torch.arange(1, torch.Size(shape).numel() + 1).view(shape)
        rebuilt = torch.zeros_like(full)
        for mesh in meshes(*sizes):
            spec = spec_on(mesh, shape, split, cut)
            sections = full.split(split.sections, split.dim)
            part = torch.cat(
                [each.chunk(mesh.tensor.size, split.dim)[mesh.tensor.rank] for each in sections], split.dim
            )
            chunks = part.chunk(mesh.shard.size, spec.part.dim)
            expected = chunks[mesh.shard.rank] if mesh.shard.rank < len(chunks) else part.narrow(spec.part.dim, 0, 0)
            assert torch.equal(spec.by_part(mesh).select(full), part)
            assert torch.equal(spec.select(full), expected)
            assert spec.numel() == expected.numel() <= spec.padded_numel
            spec.put(rebuilt, expected)
        assert torch.equal(rebuilt, full)


@pytest.mark.parametrize("sizes", MESHES)
def test_the_ranks_write_each_element_once_and_where_a_reader_looks_for_it(sizes, monkeypatch):
    monkeypatch.setattr(tiling, "_PIECE", 16)  # so that replicas divide even these shards
    for (shape, split), is_split in itertools.product(SPLITS, [True, False]):
        full = torch.arange(1, torch.Size(shape).numel() + 1).view(shape)
        stored = torch.zeros_like(full)
        for mesh in meshes(*sizes):
            spec = spec_on(mesh, shape, split, DimShard.even) if is_split else DimShard.even(full.shape, mesh)
            written = tiling.balance({"w": tiling.tiling_of(spec, full.dtype, replicas_agree=True)})
            manifest = json.loads(json.dumps(tiling.to_json(written)))
            read = tiling.from_json(manifest["tensors"]["w"], manifest["axes"])
            if chunk := read.chunk_of(mesh.job.rank):
                stored[chunk.slices] += spec.select(full)[tiling.slices_within(read.shard_of(mesh.job.rank), chunk)]
                assert (mesh.job.rank, chunk) in read.chunks_in(read.bounds)
        pieces = read.as_stored(read.bounds)
        assert sum(piece.numel for piece, _ in pieces) == full.numel()
        assert all(torch.equal(full[piece.slices], stored[place.slices]) for piece, place in pieces)
