"""Ranks share a device only by a way that passed the probe, and gloo's gaps are filled or named."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import shardwright as sw
from harness import on_ranks, refusal
from harness.ranks import require
from shardwright.cli.sharing import Devices, find_sharing
from zoo.plain import OddShapes

ONE_DEVICE = {"SIMGPU_DEVICES": 1}


@on_ranks(3, ["ddp", "fsdp"], env={"SIMGPU_DEVICES": 2})
def test_three_ranks_that_share_two_devices_train_as_one_process(job):
    Devices.like(torch.device("sim")).share(job.rank)
    model, _ = job.assert_trains_as_alone(OddShapes)
    assert model.device == torch.device("sim", job.rank % 2)


@on_ranks(2, env={**ONE_DEVICE, "NCCL_HOSTID": "node-7"})
def test_ranks_with_one_host_id_are_still_refused_one_device(job):
    with refusal("would share one sim device"):
        sw.world()


@on_ranks(2, ["fsdp"], env=ONE_DEVICE)
def test_over_gloo_a_dtensor_is_gathered_by_another_call_and_a_send_is_refused(job):
    Devices("sim", 1, "gloo", "harness.simgloo").share(job.rank)
    job.assert_trains_as_alone(OddShapes)
    mine = torch.full((2, 3), float(job.rank), device="sim").T
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        whole = DTensor.from_local(mine, DeviceMesh.from_group(sw.world().group, "sim"), [Shard(0)]).full_tensor()
    assert whole.tolist() == [[0, 0]] * 3 + [[1, 1]] * 3
    calls = {event.name for event in profile.events() if event.name.startswith("c10d::")}
    assert calls == {"c10d::_allgather_base_"}
    with refusal(f"gloo cannot run {'send' if job.rank else 'recv'} on device tensors"):
        (dist.send if job.rank else dist.recv)(torch.ones(1, device="sim"), 1 - job.rank)


TROUBLED = """
import os, sys, time, torch.distributed as dist, harness.simgloo
all_reduce = dist.all_reduce

def troubled(tensor):
    if dist.Backend.default_device_backend_map["sim"] != "gloo":
        {trouble}
    all_reduce(tensor)

dist.all_reduce = troubled
"""


def troubled(tmp_path, trouble):
    """Devices whose own backend does this in an all-reduce."""
    require("sim")
    (tmp_path / "troubled.py").write_text(TROUBLED.format(trouble=trouble))
    return Devices("sim", 1, "simccl", "troubled", str(tmp_path))


@pytest.mark.slow
def test_a_backend_that_crashes_gives_way_to_gloo(tmp_path):
    sharing = find_sharing(troubled(tmp_path, "os.abort()"))
    assert sharing.devices.backend == "gloo"
    assert "over gloo, because simccl crashed (signal 6)" in sharing.describe() and "send, recv" in sharing.describe()


@pytest.mark.slow
def test_a_backend_that_gives_wrong_numbers_is_not_used(tmp_path):
    with refusal("simccl failed", "wrong numbers"):
        find_sharing(troubled(tmp_path, "return"), ["simccl"])


@pytest.mark.slow
def test_a_backend_that_hangs_is_given_up(tmp_path):
    with refusal("simccl did not finish a few collectives in 1 s"):
        find_sharing(troubled(tmp_path, "time.sleep(1000)"), ["simccl"], timeout=1)
