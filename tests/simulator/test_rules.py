"""The rules of NCCL and cuDNN that a CPU does not have."""

import copy
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from harness import assert_close, run_on_ranks


def reduce_sparse(job):
    sw.world(device="sim")
    sparse = torch.eye(3).to_sparse().to(job.device)
    assert torch.equal((sparse + sparse).to_dense().cpu(), 2 * torch.eye(3))
    with pytest.raises(RuntimeError, match="NCCL does not support all_reduce with sparse tensors"):
        dist.all_reduce(sparse)


def test_a_collective_refuses_sparse_tensors(tmp_path):
    run_on_ranks(reduce_sparse, 2, "ddp", "sim", tmp_path)


def wait_alone(job, changed):
    sw.world(device="sim")
    group = dist.new_group(timeout=timedelta(seconds=600 if changed else 2))
    data = torch.ones(1, device=job.device)
    dist.all_reduce(data, group=group)
    if changed:
        group._get_backend(job.device)._set_default_timeout(timedelta(seconds=0.2))
    if job.rank == 0:
        with pytest.raises(RuntimeError, match=f"Timed out waiting {200 if changed else 2000}ms"):
            dist.all_reduce(data, group=group)
    sw.world().barrier()


@pytest.mark.parametrize("changed", [False, True])
def test_a_collective_honours_its_groups_timeout(changed, tmp_path):
    run_on_ranks(wait_alone, 2, "ddp", "sim", tmp_path, fresh=True, changed=changed)


def destroy_early(job):
    sw.world(device="sim")
    group, marker = dist.new_group(), job.folder / "rank 1 is about to destroy"
    dist.all_reduce(torch.ones(1, device=job.device), group=group)
    if job.rank == 1:
        time.sleep(0.5)
        marker.touch()
    dist.destroy_process_group(group)
    assert marker.exists()


def test_destroying_a_group_waits_for_the_peers(tmp_path):
    run_on_ranks(destroy_early, 2, "ddp", "sim", tmp_path)


def share_a_device(job):
    sw.world(device="sim")
    data = torch.ones(1, device="sim:0")
    os.environ.pop("NCCL_HOSTID", None)
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.all_reduce(data, group=dist.new_group())
    os.environ["NCCL_HOSTID"] = f"host of rank {job.rank}"
    dist.all_reduce(data, group=dist.new_group())
    assert data.item() == 2


def test_ranks_share_a_device_only_under_different_host_ids(tmp_path):
    run_on_ranks(share_a_device, 2, "ddp", "sim", tmp_path, fresh=True)


def flatten(job):
    rnn = nn.LSTM(3, 4, num_layers=2)
    values, objects = copy.deepcopy(rnn.state_dict()), list(rnn.parameters())
    rnn.to(job.device)
    (first,) = {param.untyped_storage().data_ptr() for param in rnn.parameters()}
    held = rnn.weight_ih_l0.detach()
    rnn.flatten_parameters()
    assert held.data_ptr() == first != rnn.weight_ih_l0.data_ptr()
    assert all(param is before for param, before in zip(rnn.parameters(), objects, strict=True))
    assert_close(rnn.state_dict(), values, 0)


def test_a_recurrent_layer_moves_its_weights_into_one_buffer(tmp_path):
    run_on_ranks(flatten, 1, "single", "sim", tmp_path)


def keep_statistics(job, recompute):
    inputs = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0)) + 2
    norms = {device: nn.BatchNorm1d(4).to(device) for device in ("cpu", job.device)}
    for device, norm in norms.items():
        for batch in inputs.to(device):
            output = checkpoint(norm, batch, use_reentrant=False) if recompute else norm(batch)
            output.square().sum().backward()
    assert norms["cpu"].running_mean.min() > 0.1
    assert_close(norms[job.device].state_dict(), norms["cpu"].state_dict())


@pytest.mark.parametrize("recompute", [False, True])
def test_batch_norm_keeps_the_statistics_that_it_does_on_a_cpu(recompute, tmp_path):
    run_on_ranks(keep_statistics, 1, "single", "sim", tmp_path, recompute=recompute)
