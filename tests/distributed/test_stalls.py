"""A rank that stalls, leaves or goes another way is named, and a slow but healthy job is left alone."""

import logging
import sys
import threading
import time
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import shardwright as sw
from harness import on_ranks, refusal, run_on_ranks, train_alone
from harness.launched import TRAIN
from harness.programs import finish, started
from harness.ranks import free_port
from harness.stalled import until_rank_0_has_raised
from shardwright.distributed import stacks
from shardwright.distributed.progress import BACKWARD
from shardwright.distributed.stalls import RankStatus, explain_stall, never_arrives
from zoo.plain import Net


def logged():
    """Returns a list that collects the logger's warnings and errors from now on."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda status: messages.append(status.getMessage())
    logging.getLogger("shardwright").addHandler(handler)
    return messages


def stall(*_):
    time.sleep(3.5)


STALL = f"test_stalls.py:{stall.__code__.co_firstlineno + 1}"


def in_step(job, timeout=None):
    """Returns a model and an optimizer that are past their first steps, in which the ranks also meet."""
    model, opt = job.start(Net)
    job.run(model, opt, range(2))
    sw.world(timeout=timeout).barrier()
    return model, opt


def line_of(rank, report):
    return next(line for line in report.splitlines() if f"  rank {rank}: " in line)


@on_ranks(3, devices=["cpu"], fresh=True, timeout=20)
def test_a_stall_is_logged_before_the_backends_error_leaves_a_plain_backward(job):
    messages, (model, opt) = logged(), in_step(job, timeout=2.5)
    if job.rank == 1:
        stall()
        assert messages == []
        return
    with pytest.raises(RuntimeError):
        job.run(model, opt, [2])
    (report,) = messages
    assert "rank 1 held up the job" in report and "waiting in a backward pass" in report
    assert STALL in line_of(1, report) and "2 backward passes and 2 optimizer steps" in line_of(1, report)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("engine", "phase"), [("ddp", "backward"), ("fsdp", "forward"), ("zero1", "step")])
def test_a_stall_inside_a_phase_is_raised_with_its_line(engine, phase, tmp_path):
    run_on_ranks(stall_inside, 2, engine, "cpu", tmp_path, fresh=True, timeout=30, phase=phase)


def stall_inside(job, phase):
    model, opt = in_step(job, timeout=1.5)
    if job.rank == 0:
        with refusal("rank 1 held up the job", STALL, f"{phase} pass for" if phase != "step" else "optimizer step for"):
            job.run(model, opt, [2], backward=sw.backward)
        return

    def stall_and_end(*_):
        stall()
        raise TimeoutError

    if phase == "backward":
        next(model.parameters()).register_hook(stall_and_end)
    elif phase == "forward":
        sw.unwrap(model).register_forward_pre_hook(stall_and_end)
    else:
        opt.register_step_pre_hook(stall_and_end)
    with pytest.raises(TimeoutError):
        job.run(model, opt, [2])


@pytest.mark.sampled(1)
@on_ranks(2, ["ddp", "fsdp"], fresh=True, timeout=30)
def test_a_meeting_that_can_never_complete_raises_long_before_the_timeout(job):
    if job.device_type == "cuda":
        pytest.skip("under NCCL the host runs ahead of a collective, so this is reported only near the timeout")
    model, opt = in_step(job)
    if job.rank == 1:
        return until_rank_0_has_raised(job, lambda: job.run(model, opt, [2]))
    for _ in range(2):  # the second, as from a `finally`, must not wait either
        with refusal("rank 1 did not arrive at barrier(), and never will", "rank 0: waiting at", "rank 1: waiting in"):
            sw.world().barrier()
    (job.folder / "raised").touch()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, skip=None):
        x = torch.ones(4)
        for index, layer in enumerate(self.layers):
            x = x if index == skip else layer(x)
        return x.sum()


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True, timeout=30)
def test_a_block_that_one_rank_skips_later_on_is_refused_long_before_the_timeout(job):
    model, _ = job.start(Branching, blocks=["layers.*"])
    model().backward()
    if job.rank == 1:
        return until_rank_0_has_raised(job, model)
    with refusal("rank 1 did not arrive at the forward of model.layers.2", "find_unused=True"):
        model(skip=1)
    (job.folder / "raised").touch()


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_a_branch_that_all_take_for_the_first_time_waits_for_a_slow_rank(job):
    messages, (model, _) = logged(), job.start(Branching, blocks=["layers.*"])
    for _ in range(2):
        model().backward()
    if job.rank == 0:
        model.layers[0].register_forward_hook(stall)
    model(skip=1).backward()
    assert messages == []


@pytest.mark.slow
@on_ranks(2, devices=["cpu"], fresh=True)
def test_long_work_that_keeps_no_rank_waiting_is_left_alone(job):
    messages, (model, opt) = logged(), in_step(job, timeout=1.5)
    sw.save(job.folder / "run", model, opt, background=True).result()
    assert len(list(DataLoader(range(4), num_workers=1))) == 4
    for _ in range(8):  # the script's own collectives, for longer in all than the timeout
        time.sleep(0.25 * job.rank)
        dist.barrier()
    time.sleep(1.5)
    job.run(model, opt, [2])
    job.assert_weights(model, train_alone(Net, job.size))
    if job.rank == 0:
        model(**job.batch(model))
    time.sleep(1.5)
    assert messages == []


@on_ranks(2, ["single"], ["cpu"], fresh=True)
def test_one_process_starts_no_thread(job):
    job.assert_trains_as_alone(Net)
    assert [thread.name for thread in threading.enumerate() if "shardwright" in thread.name] == []


@on_ranks(2, devices=["cpu"], fresh=True)
def test_the_timeout_of_the_scripts_own_group_is_heeded(job):
    dist.init_process_group("gloo")
    dist.group.WORLD.set_timeout(timedelta(seconds=2.5))
    messages, (model, opt) = logged(), in_step(job)
    if job.rank == 1:
        return stall()
    with pytest.raises(RuntimeError):
        job.run(model, opt, [2])
    assert "rank 1 held up the job" in messages[0]


@contextmanager
def without_a_launcher(*command):
    """Starts two ranks by their variables, as srun or mpirun do, and yields them. Rank 0 keeps the store."""
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    envs = [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in (0, 1)]
    with ExitStack() as stack:
        yield [stack.enter_context(started(sys.executable, *command, env=env)) for env in envs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "phrase"), [("leave", "end of its script"), ("kill", "keeps the job's store"), ("stop", "job's store")]
)
def test_the_rank_that_keeps_the_store_is_named_too(tmp_path, fault, phrase):
    with without_a_launcher(TRAIN, tmp_path, "--fault", fault, "--culprit", 0) as (_, waiting):
        done = finish(waiting, check=False, timeout=60)
    assert done.returncode == 1 and "rank 0 held up the job" in done.stderr, done.stderr
    assert phrase in line_of(0, done.stderr)


SCRIPT = """
import sys, time, torch, shardwright as sw
model = torch.nn.Linear(2, 1)
model, opt = sw.prepare(model, torch.optim.SGD(model.parameters(), 0.1), engine="ddp", device="cpu")
rank = sw.world().rank
for step in range(3 - rank if sys.argv[1] == "skip" else 3):
    model(torch.ones(2)).sum().backward()
    opt.step()
if sys.argv[1] == "skip":
    sw.world().barrier()
else:
    sw.world(timeout=1)
    time.sleep(2.5 * (rank == int(sys.argv[1])))
"""


@pytest.mark.slow
def test_after_a_deadlock_both_ranks_exit_without_waiting_for_the_timeout():
    with without_a_launcher("-c", SCRIPT, "skip") as ranks:
        ahead, behind = (finish(rank, check=False, timeout=45) for rank in ranks)
    assert (ahead.returncode, behind.returncode) == (1, 1)
    assert "rank 1 fell out of step with rank 0" in ahead.stderr, ahead.stderr
    assert "2 optimizer steps" in line_of(1, behind.stderr) and "and never will" in behind.stderr


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_may_work_on_alone_after_the_others_have_ended(rank):
    with without_a_launcher("-c", SCRIPT, rank) as ranks:
        said = "".join(finish(each, timeout=60).stderr for each in ranks)
    assert not any(word in said for word in ("held up", "c10d", "Error")), said


# NCCL's collectives do not hold the host back, unlike those that run here, so its cases are given as statuses.
AT_A_BARRIER = RankStatus(barrier="barrier()", arrivals=1, blocked=True, idle=9, still=9)


def test_a_rank_that_is_ahead_of_its_device_may_still_come_to_a_meeting():
    ahead = RankStatus(position=(0, 2, 0), idle=9, still=9)
    assert not never_arrives(AT_A_BARRIER, ahead)
    assert not never_arrives(AT_A_BARRIER, replace(ahead, position=(0, 1, 0), phase=BACKWARD, still=0))
    assert never_arrives(AT_A_BARRIER, replace(ahead, position=(0, 1, 0), phase=BACKWARD))


def test_of_many_ranks_that_ran_ahead_by_different_amounts_only_the_last_is_blamed():
    statuses = {rank: RankStatus(position=(0, 8 + 2 * (rank % 2), 0), source_line="train.py:9") for rank in range(1024)}
    statuses[700] = RankStatus(position=(0, 6, 0), source_line="data.py:3")
    report = explain_stall(1, statuses)
    assert report.ranks == [700] and len(report.lines) == 3 and "data.py:3" in report.lines[-1]


def test_a_sampled_stack_keeps_no_local_alive():
    def work():
        local = torch.ones(1)
        return weakref.ref(local), stacks.stack_of(threading.get_ident())

    reference, stack = work()
    assert reference() is None and "work" in [call.code.co_name for call in stack]


@on_ranks(2, ["ddp"], ["cpu"])
def test_a_long_wait_in_a_collective_keeps_none_of_its_callers_tensors(job):
    def wait():
        activations = torch.ones(1)
        dist.all_reduce(torch.ones(1))
        return weakref.ref(activations)

    job.start(Net)
    time.sleep(1.6 * job.rank)  # three heartbeats
    assert wait()() is None
