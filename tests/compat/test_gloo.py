"""Canaries for `_compat/gloo.py`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import shardwright as sw
from harness import on_ranks
from shardwright._compat import gloo


@on_ranks(2, devices=["cpu"], fresh=True)
def test_dtensor_gathers_through_our_kernel_and_gets_the_same_rows(job):
    mesh = DeviceMesh.from_group(sw.world("cpu").group, "cpu")
    rows = DTensor.from_local(torch.arange(6.0).view(2, 3) + 6 * job.rank, mesh, [Shard(0)])
    stock, calls, ours = rows.full_tensor().tolist(), [], gloo.all_gather
    gloo.all_gather = lambda *arguments: calls.append(arguments) or ours(*arguments)
    gloo.reroute_functional_all_gather("cpu")
    assert rows.full_tensor().tolist() == stock == torch.arange(12.0).view(4, 3).tolist() and len(calls) == 1


@on_ranks(2, devices=["cpu"])
def test_a_send_goes_through_the_groups_method(job):
    def refuse(tensors, *_):
        raise ValueError(f"{tensors[0].item()} was not sent")

    sw.world("cpu")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="7 was not sent"):
        patch.setattr(dist.ProcessGroup, "send", dist.ProcessGroup.send)  # so that it is put back
        gloo.call_before("send", refuse)
        dist.isend(torch.tensor(7), 1 - job.rank)
