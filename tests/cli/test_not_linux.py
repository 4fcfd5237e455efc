"""`launch`, `should_stop` and `check` without the calls and signals that macOS or Windows lack."""

import os
import signal

import pytest

from harness.launched import TRAIN, reports
from harness.programs import ROOT, SHARDWRIGHT, finish, is_running, shardwright, started, until

LAUNCH = (*SHARDWRIGHT, "launch", "--nproc", 2)


@pytest.fixture
def not_linux():
    return {"PYTHONPATH": f"{ROOT / 'tests/scripts/not_linux'}{os.pathsep}{os.environ['PYTHONPATH']}"}


def test_sigterm_reaches_the_ranks_which_save_and_stop(tmp_path, not_linux):
    with started(*LAUNCH, TRAIN, tmp_path, "--fault", "slow", env=not_linux) as job:
        until(lambda: (tmp_path / "pid-1").exists() or job.poll() is not None)
        job.send_signal(signal.SIGTERM)
        finish(job)
    first, second = (report["steps"] for report in reports(tmp_path))
    assert first == second < 6


def test_ranks_end_when_the_launcher_is_killed(tmp_path, not_linux):
    (tmp_path / "waits.py").write_text("import os, time\nos.write(1, b'%d\\n' % os.getpid())\ntime.sleep(30)")
    with started(*LAUNCH, tmp_path / "waits.py", env=not_linux) as job:
        pids = [int(job.stdout.readline()) for _ in range(2)]
        job.kill()
        until(lambda: not any(map(is_running, pids)), 10)


STEP = """
import torch, shardwright as sw
torch.manual_seed(0)
model, loader = torch.nn.Linear(2, 1), torch.utils.data.DataLoader(torch.randn(8, 2), 2)
model, opt, loader = sw.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
for batch in loader:
    model(batch).square().mean().backward()
    opt.step()
    opt.zero_grad()
    sw.world().should_stop()
"""


@pytest.mark.slow
def test_check(tmp_path, not_linux):
    (tmp_path / "step.py").write_text(STEP)
    done = shardwright("check", "--engines", "ddp", "--steps", 1, tmp_path / "step.py", env=not_linux)
    assert done.stdout.splitlines()[1].split() == ["ddp", "equal"]
