"""Runs whole programs, as users do, and leaves no process behind."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARDWRIGHT = (sys.executable, "-m", "shardwright")


@contextlib.contextmanager
def started(*command, env=None, cwd=None):
    """In a session of its own, which is killed after the block."""
    variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **(env or {})}
    process = subprocess.Popen(
        list(map(str, command)),
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, check=True, timeout=240):
    done = subprocess.CompletedProcess(process.args, None, *process.communicate(timeout=timeout))
    done.returncode = process.returncode
    assert not (check and done.returncode), (
        f"exit status {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    )
    return done


def run(*command, env=None, cwd=None, check=True, timeout=240):
    with started(*command, env=env, cwd=cwd) as process:
        return finish(process, check, timeout)


def python(*arguments, **settings):
    return run(sys.executable, *arguments, **settings)


def shardwright(*arguments, **settings):
    return run(*SHARDWRIGHT, *arguments, **settings)


def until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def tool(name, in_ci=False):
    """A program from outside Python, without which the test is skipped. If CI installs it, there the test fails."""
    missing = pytest.fail if in_ci and os.environ.get("CI") else pytest.skip
    return shutil.which(name) or missing(f"{name} is not installed")
