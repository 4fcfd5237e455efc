"""Canaries: what `_compat/dtensor.py` relies on, and why the public call does not serve."""

import torch
from torch.distributed.tensor import DTensor, Shard

import shardwright as sw
from harness import on_ranks
from shardwright._compat import dtensor
from shardwright.distributed.mesh import Mesh


def test_the_check_passes():
    assert dtensor.check() is None


@on_ranks(2, ["fsdp"])
def test_a_shard_keeps_its_memory_where_from_local_would_move_it(job):
    mesh = Mesh(sw.world(job.device_type), job.size).device_mesh
    rows = torch.ones(2 - job.rank, 2)
    like = DTensor.from_local(rows, mesh, [Shard(0)], shape=torch.Size([3, 2]), stride=(2, 1))
    assert like.to_local().device == job.device
    for shard in (rows, rows.bfloat16()):
        made = dtensor.dtensor_like(like, shard)
        assert (made.shape, made.placements, made.dtype) == (like.shape, like.placements, shard.dtype)
        assert made.to_local().is_cpu and made.to_local().data_ptr() == shard.data_ptr()
        assert (made + made).dtype == shard.dtype
