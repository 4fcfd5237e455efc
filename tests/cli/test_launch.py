"""`shardwright launch` and the scripts in `launch/`, with real processes."""

import os
import signal
import time

import psutil
import pytest

from harness.launched import TRAIN, assert_trained, reports
from harness.programs import ROOT, SHARDWRIGHT, finish, is_running, run, shardwright, started, tool, until
from harness.ranks import free_port

LAUNCH = (*SHARDWRIGHT, "launch", "--nproc", 2)


def rank_pids(folder):
    until(lambda: all((folder / f"pid-{rank}").exists() and (folder / f"pid-{rank}").read_text() for rank in (0, 1)))
    return [int((folder / f"pid-{rank}").read_text()) for rank in (0, 1)]


def test_options_reach_prepare_and_the_scripts_arguments_stay_as_they_are(tmp_path):
    odd = ["--nproc", "9", "a b", "${local_rank}", "$(x); `y`", "", "--", "-m"]
    run(
        ROOT / "launch/one-node.sh",
        "--engine",
        "fsdp",
        TRAIN,
        tmp_path,
        *odd,
        env={"NPROC": 2, "OMP_NUM_THREADS": None},
    )
    for report in assert_trained(tmp_path):
        assert (report["arguments"][1:], report["class"]) == (odd, "FSDPNet")
        assert report["threads"] == max(len(os.sched_getaffinity(0)) // 2, 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("fault", "last"), [("raise", "ValueError: the data is bad"), ("kill", "rank 1 was killed by SIGKILL")]
)
def test_when_a_rank_dies_the_job_ends_soon_with_that_ranks_error(tmp_path, fault, last):
    with started(*LAUNCH, TRAIN, tmp_path, "--fault", fault) as job:
        pids, start = rank_pids(tmp_path), time.monotonic()
        done = finish(job, check=False, timeout=25)
    assert done.returncode and last in done.stderr.splitlines()[-1], (done.stderr, time.monotonic() - start)
    assert not any(map(is_running, pids))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("fault", "last"), [("stall", "in the script for"), ("stop", "no heartbeat"), ("leave", "end of its script")]
)
def test_the_job_ends_with_the_rank_that_held_it_up_and_not_the_one_that_waited(tmp_path, fault, last):
    done = run(*LAUNCH, TRAIN, tmp_path, "--fault", fault, check=False, timeout=60)
    headline, waiting, culprit = done.stderr.splitlines()[-3:]
    assert done.returncode and headline == "shardwright: rank 1 held up the job.", done.stderr
    assert "rank 0: waiting in a backward pass" in waiting
    assert "rank 1: " in culprit and last in culprit
    assert fault == "stop" or "2 optimizer steps" in culprit  # a stopped rank's record is a heartbeat old


@pytest.mark.slow
def test_a_restart_after_a_kill_ends_with_the_unbroken_runs_weights(tmp_path):
    run(*LAUNCH, "--max-restarts", 1, TRAIN, tmp_path, "--fault", "kill once")
    assert all(report["resumed"] for report in assert_trained(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_one_node_listens_on_loopback_and_an_interrupt_leaves_nothing_running(tmp_path, number):
    with started(*LAUNCH, TRAIN, tmp_path, "--fault", "slow") as job:
        pids = rank_pids(tmp_path)
        sockets = [each for pid in (job.pid, *pids) for each in psutil.Process(pid).net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        job.send_signal(number)
        assert finish(job, check=False, timeout=20).returncode
        until(lambda: not any(map(is_running, pids)), 10)


@pytest.mark.parametrize(
    ("number", "to"), [pytest.param(signal.SIGUSR1, "launcher", marks=pytest.mark.slow), (signal.SIGUSR1, "rank 1")]
)
def test_after_a_schedulers_signal_all_ranks_stop_at_one_step(tmp_path, number, to):
    with started(*LAUNCH, TRAIN, tmp_path, "--fault", "slow") as job:
        pids = rank_pids(tmp_path)
        os.kill(job.pid if to == "launcher" else pids[1], number)
        finish(job)
    first, second = (report["steps"] for report in reports(tmp_path))
    assert first == second < 6


def on_two_nodes(command, env=lambda node: {}):
    with started(*command(0), env=env(0)) as first, started(*command(1), env=env(1)) as second:
        finish(first), finish(second)


def test_two_nodes_by_the_script_for_several(tmp_path):
    shared = {"NNODES": 2, "HEAD": "127.0.0.1", "PORT": free_port(), "NPROC": 1}
    on_two_nodes(lambda _: (ROOT / "launch/many-nodes.sh", TRAIN, tmp_path), lambda node: {**shared, "NODE_RANK": node})
    assert [report["local_rank"] for report in assert_trained(tmp_path)] == [0, 0]


@pytest.mark.slow
def test_two_nodes_by_slurms_variables(tmp_path):
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NUM_TASKS": 2}
    step["SLURM_STEP_NODELIST"] = "127.0.0.[1-2]"
    on_two_nodes(
        lambda _: (*SHARDWRIGHT, "launch", TRAIN, tmp_path),
        lambda node: {**step, "SLURM_NODEID": node, "SLURM_PROCID": node, "SLURM_LOCALID": 0},
    )
    assert_trained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "status"),
    [({"JOB_COMPLETION_INDEX": 0}, 143), ({"SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_STEP_NUM_NODES": 1}, 0)],
    ids=["Kubernetes", "SLURM"],
)
def test_a_stop_that_only_the_rank_was_signalled_for_is_no_success_to_kubernetes(tmp_path, env, status):
    (tmp_path / "stops.py").write_text(
        "import signal, shardwright as sw\nsw.world().should_stop()\n"
        "signal.raise_signal(signal.SIGTERM)\nassert sw.world().should_stop()"
    )
    assert shardwright("launch", "--nproc", 1, tmp_path / "stops.py", env=env, check=False).returncode == status


@pytest.mark.slow
def test_a_group_that_the_script_starts_itself_survives_a_restart(tmp_path):
    run(*LAUNCH, "--max-restarts", 1, TRAIN, tmp_path, "--fault", "kill once", "--own-group", timeout=120)
    assert [report["restarts"] for report in assert_trained(tmp_path)] == [1, 1]


def test_the_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("launch/*.sh"), ROOT / "launch/slurm.sbatch", ROOT / ".ci/run"]
    assert run(tool("shellcheck", in_ci=True), *scripts).stdout == ""


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("flags", "phrase"),
    [(["--engine", "fsd"], "Did you mean 'fsdp'"), (["--nnodes", 2], "--rdzv-endpoint"), (["--nproc", 0], "--nproc")],
)
def test_a_wrong_flag_stops_it_before_any_rank_starts(tmp_path, flags, phrase):
    done = shardwright("launch", *flags, TRAIN, tmp_path, check=False)
    assert done.returncode == 2 and phrase in done.stderr and "Traceback" not in done.stderr
