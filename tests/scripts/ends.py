"""Two ranks take a step on simulated devices, and then end in the way named: ends.py HOW FOLDER"""

import atexit
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch

import simgpu  # noqa: F401

atexit.register(lambda: print(not torch.distributed.is_initialized()))  # runs after shardwright's handlers

import shardwright as sw  # noqa: E402

how, folder = sys.argv[1], Path(sys.argv[2])
model = sw.prepare(torch.nn.Linear(200, 200), engine="ddp", device="sim")
here = sw.world()
model(torch.ones(200, device=here.device)).sum().backward()
pids = sw.gather(os.getpid())


def wait_until_gone(pid):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return
        except OSError:
            return
        time.sleep(0.05)
    os._exit(9)


if how == "save":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))
    sw.save(folder / "run", model, background=True)
if here.rank == 0 and how in ("exit", "raise", "save"):
    time.sleep(60)
if (here.rank, how) in ((0, "work on"), (1, "rank 0 first")):
    wait_until_gone(pids[1 - here.rank])
    time.sleep(1)
(folder / f"ended-{here.rank}").touch()
if how == "exit":
    raise SystemExit(3)
if how == "raise":
    raise MemoryError
