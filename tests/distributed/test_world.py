"""Devices, seeds, and the small exchanges between ranks."""

import random
import time

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

import shardwright as sw
from harness import on_ranks, refusal
from zoo.plain import Net


@on_ranks(2, devices=["cpu", "sim"], fresh=True)
def test_auto_takes_the_ranks_own_device_and_an_absent_one_is_an_error(job):
    here = sw.world(None if job.device_type != "cpu" else "cpu")
    assert (here.rank, here.size, here.device, here.is_main) == (job.rank, 2, job.device, job.rank == 0)
    assert job.device_type == "cpu" or torch.empty(1, device=job.device_type).device == job.device
    with refusal("device='xpu' was asked for"):
        job.start(Net, device="xpu")


@on_ranks(2, env={"LOCAL_RANK": ""})
def test_without_a_local_rank_no_rank_touches_anothers_device(job):
    import simgpu

    assert sw.world().device == job.device
    assert simgpu.books(job.rank).syncs > 0 and simgpu.books(1 - job.rank).syncs == 0


@on_ranks(2, fresh=True)
def test_the_first_prepare_connects_the_devices_and_world_does_not(job):
    def prepare():
        job.prepare(DataLoader(range(4)))

    for call, collectives in ((sw.world, 0), (prepare, 1), (prepare, 0)):
        with job.counting() as counts:
            call()
        assert counts["collectives"] == collectives


@on_ranks(2, env={"SIMGPU_DEVICES": 2})
def test_a_first_collective_that_fails_names_nccls_variable(job):
    here = sw.world("sim")
    if job.rank == 1:
        here.control.barrier("prepare() or Accelerator()")  # the host arrives, and the device never does
        return time.sleep(2)
    with refusal("the first collective on sim:0 failed", "NCCL_SOCKET_IFNAME"):
        job.prepare(DataLoader(range(4)), timeout=1)


@on_ranks(3, env={"SIMGPU_DEVICES": 2})
def test_more_ranks_than_devices_is_refused_on_all(job):
    with refusal("only 2 sim devices"):
        sw.world()


@on_ranks(2, env={"SIMGPU_DEVICES": 1})
def test_ranks_that_see_one_device_call_it_0_unless_it_is_the_same_one(job):
    import os

    with refusal("would share one sim device"):
        sw.world()
    os.environ["CUDA_VISIBLE_DEVICES"] = str(job.rank)
    assert sw.world().device == torch.device("sim", 0)


@on_ranks(2, devices=["cpu"], fresh=True, call=["prepare", "save", "gather", "barrier"])
def test_a_rank_that_never_arrives_is_named(job, call):
    here = sw.world("cpu")
    sw.world(timeout=0.5)
    calls = {"prepare": lambda: job.start(Net), "save": lambda: sw.save(job.folder), "gather": lambda: sw.gather(1)}
    if job.rank == 1:
        time.sleep(1.5)
    else:
        with refusal(f"rank 1 did not arrive at {call}()"):
            calls.get(call, here.barrier)()


@on_ranks(2, devices=["cpu"])
def test_each_rank_has_its_own_reproducible_streams(job):
    def draws():
        sw.seed(3)
        return [random.random(), numpy.random.rand(), torch.rand(()).item()]

    sw.world("cpu")
    assert draws() == draws()
    assert len(set(sw.gather(draws()))) == 6


@on_ranks(2, devices=["cpu", "sim"])
def test_gather_and_mean(job):
    sw.world(job.device_type)
    rows = torch.full((job.rank + 1, 2), job.rank, device=job.device)
    found = sw.gather({"rows": rows, "pair": (rows.sum().bfloat16(), rows.bool())})
    assert found["rows"].tolist() == [[0, 0], [1, 1], [1, 1]] and found["rows"].device == job.device
    assert (found["pair"][0].tolist(), found["pair"][1].dtype) == ([0, 4], torch.bool)
    assert (sw.gather("ab"[job.rank]), sw.gather([job.rank] * 2)) == (["a", "b"], [0, 0, 1, 1])
    assert sw.mean(job.rank, weight=1 + 2 * job.rank) == pytest.approx(0.75)
    assert sw.mean(rows.sum()).item() == 2
    with refusal("rank 1"):
        sw.gather(torch.zeros(1, 1 + job.rank))


@on_ranks(2, devices=["cpu"])
def test_the_main_rank_goes_first(job):
    with sw.world("cpu").main_first():
        assert (job.folder / "cache").exists() == (job.rank == 1)
        (job.folder / "cache").touch()
