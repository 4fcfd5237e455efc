"""A rank exits with its own status, and does not wait in the device backend's shutdown for ranks that go on."""

import sys
import time

import pytest

from harness.programs import ROOT, finish, run, started
from harness.ranks import free_port, require

ENDS = ROOT / "tests/scripts/ends.py"
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def simulated_devices():
    require("sim")


def torchrun(how, folder):
    command = ("torchrun", "--nproc-per-node", 2, "--master-port", free_port(), ENDS, how, folder)
    return run(*command, check=False, timeout=90)


@pytest.mark.parametrize(
    ("how", "status"), [("exit", 3), pytest.param("raise", 1, marks=SLOW), pytest.param("save", 1, marks=SLOW)]
)
def test_the_launcher_sees_a_rank_fail_while_the_other_is_busy(tmp_path, how, status):
    done = torchrun(how, tmp_path)
    assert done.returncode and f"exitcode: {status}) local_rank: 1" in done.stderr, done.stderr
    assert time.time() - (tmp_path / "ended-1").stat().st_mtime < 20
    assert how != "save" or "could not write" in done.stderr


@SLOW
def test_rank_0_may_work_on_after_the_other_has_exited(tmp_path):
    done = torchrun("work on", tmp_path)
    assert done.returncode == 0 and (tmp_path / "ended-0").exists(), done.stderr
    assert "Error" not in done.stderr


@SLOW
@pytest.mark.parametrize(("how", "destroyed"), [("together", "True"), ("rank 0 first", "False")])
def test_groups_are_destroyed_only_by_ranks_that_end_together(tmp_path, how, destroyed):
    """Without an agent, rank 0 takes the job's store with it."""
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = (sys.executable, ENDS, how, tmp_path)
    with started(*command, env={**shared, "RANK": 0}) as first, started(*command, env={**shared, "RANK": 1}) as second:
        for done in (finish(first, timeout=60), finish(second, timeout=60)):
            assert done.stdout.split() == [destroyed] and "c10d" not in done.stderr, done.stderr
