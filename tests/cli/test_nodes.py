"""Launchers on two nodes, in network namespaces, end and restart together."""

import signal
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from harness.launched import TRAIN, assert_trained, reports
from harness.network import two_nodes
from harness.programs import ROOT, SHARDWRIGHT, finish, started, until

SLOW = pytest.mark.slow


@pytest.fixture
def nodes(tmp_path):
    with two_nodes(tmp_path) as made:
        yield made


def launch(number, numbered=True):
    flags = ("--nnodes", 2, "--nproc", 1, "--rdzv-endpoint", "10.13.0.1:29500")
    return *SHARDWRIGHT, "launch", *flags, *(("--node-rank", number) if numbered else ())


def torchrun(number, numbered):
    if numbered:
        return "torchrun", "--nnodes", 2, "--node-rank", number, "--master-addr", "10.13.0.1", "--master-port", 29500
    meeting = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "node0:29500", "--local-addr", f"10.13.0.{number + 1}")
    return "torchrun", "--nnodes", 2, *meeting


@contextmanager
def on_each(nodes, command):
    with ExitStack() as stack:
        yield [stack.enter_context(started(*node.command(*command(number)))) for number, node in enumerate(nodes)]


def wait_for_a_step(folder):
    until(lambda: (folder / "pid-0").exists() and (folder / "pid-1").exists())


@pytest.mark.parametrize(
    ("launcher", "numbered", "flags"),
    [
        (launch, True, ["--fault", "kill unnoticed"]),
        pytest.param(launch, False, ["--fault", "kill unnoticed", "--culprit", 0], marks=SLOW),
        pytest.param(launch, True, ["--fault", "kill once"], marks=SLOW),
        pytest.param(torchrun, True, ["--fault", "kill unnoticed"], marks=SLOW),
        pytest.param(torchrun, False, ["--fault", "kill unnoticed"], marks=SLOW),
    ],
    ids=["numbered", "by arrival", "both crash", "torchrun numbered", "torchrun by arrival"],
)
def test_when_one_nodes_rank_dies_both_start_again(nodes, tmp_path, launcher, numbered, flags):
    with on_each(nodes, lambda n: (*launcher(n, numbered), "--max-restarts", 1, TRAIN, tmp_path, *flags)) as jobs:
        for job in jobs:
            finish(job, timeout=120)
    found = assert_trained(tmp_path)
    assert all(report["resumed"] for report in found)
    counts = [report["restarts"] for report in found]
    assert counts == ([0, 1] if launcher is torchrun and not numbered else [1, 1])


@SLOW
@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("fault", "last"), [("kill unnoticed", "rank 1 was killed by SIGKILL"), ("raise", "ValueError: the data is bad")]
)
def test_without_a_restart_both_nodes_end_with_that_ranks_error(nodes, tmp_path, fault, last):
    with on_each(nodes, lambda n: (*launch(n), TRAIN, tmp_path, "--fault", fault)) as jobs:
        for done in [finish(job, check=False, timeout=60) for job in jobs]:
            assert done.returncode and last in done.stderr.splitlines()[-1], done.stderr


# Stands for ranks that wait in NCCL. It does not import torch, and so starts quickly.
WAITS = """
import os, pathlib, sys, time
pathlib.Path(sys.argv[1], f"pid-{os.environ['RANK']}").touch()
time.sleep(600 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
"""


@SLOW
def test_when_node_0_is_killed_the_other_ends_and_says_so(nodes, tmp_path):
    (tmp_path / "waits.py").write_text(WAITS)
    with on_each(nodes, lambda n: (*launch(n), tmp_path / "waits.py", tmp_path)) as (first, second):
        wait_for_a_step(tmp_path)
        first.kill()
        done = finish(second, check=False, timeout=30)
    assert done.returncode == 1 and "node 0 is gone" in done.stderr.splitlines()[-1]


@SLOW
def test_a_killed_nodes_replacement_restarts_the_job(nodes, tmp_path):
    def command(number):
        return *launch(number), "--max-restarts", 1, tmp_path / "waits.py", tmp_path

    (tmp_path / "waits.py").write_text(WAITS)
    with on_each(nodes, command) as (first, second):
        wait_for_a_step(tmp_path)
        second.kill()
        with started(*nodes[1].command(*command(1))) as replacement:
            finish(replacement, timeout=60)
        assert "node 1 was replaced" in finish(first, timeout=30).stderr


@pytest.mark.sampled(1)
@pytest.mark.parametrize("preempted", [1, 0])
def test_the_kubernetes_job_survives_the_preemption_of_one_pod(nodes, tmp_path, preempted):
    _, manifest = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
    spec = manifest["spec"]
    (container,) = spec["template"]["spec"]["containers"]

    def pod(index):
        words = (word.replace("$(NODE_RANK)", str(index)) for word in container["args"][:-1])
        words = (word.replace("train-0.train", "node0") for word in words)
        return *container["command"], *words, "--max-restarts=1", TRAIN, tmp_path, "--fault", "slow"

    with on_each(nodes, pod) as pods:
        wait_for_a_step(tmp_path)
        pods[preempted].send_signal(signal.SIGTERM)
        statuses = [finish(each, check=False, timeout=60).returncode for each in pods]
    # Kubernetes never starts an index again that has exited with 0.
    (ignored,) = (rule["onExitCodes"]["values"] for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule)
    assert statuses == [143, 143] and ignored == [143] and spec["podReplacementPolicy"] == "Failed"
    first, second = (report["steps"] for report in reports(tmp_path))
    assert first == second < 6
    with on_each(nodes, pod) as pods:
        for each in pods:
            finish(each, timeout=120)
    assert all(report["resumed"] for report in assert_trained(tmp_path, spec["completions"]))
