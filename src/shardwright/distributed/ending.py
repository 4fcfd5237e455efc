"""Ends the process group that we started when the process exits, without waiting for ranks that are not exiting.

Destroying an NCCL group waits for the other ranks. If they wait for this one, the launcher never sees it fail. An exit
handler cannot tell `sys.exit(1)` from a normal end, so the groups are destroyed only when all ranks end together.
Otherwise they are left to the operating system, and the process exits with the status that it would have had.
"""

import atexit
import ctypes
import os
import signal
import sys
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwright._compat.process_groups import all_groups

_GRACE = 3.0  # seconds to wait for the other ranks to reach their exit
_EXIT_TIMEOUT = 60  # seconds that a rank may take to exit after an uncaught exception
_TAG = 0x454E44  # keeps these messages apart from other sends on the control group
_control: "weakref.ref[dist.ProcessGroup] | None" = None


def destroy_at_exit() -> None:
    atexit.unregister(_end_groups)
    atexit.register(_end_groups, os.getpid())


def use_control_group(group: dist.ProcessGroup) -> None:
    """Names the gloo group over which the ranks find out whether all are exiting."""
    global _control
    _control = weakref.ref(group)


def _end_groups(owner: int) -> None:
    atexit.unregister(_end_groups)  # a failed background save runs the exit handlers itself
    if os.getpid() != owner or not dist.is_initialized():
        return
    groups = all_groups()
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
    elif getattr(sys, "last_value", None) is not None:
        _abandon(groups)
        if hasattr(signal, "alarm"):  # it ends a destructor that waits, when no Python thread can run any more
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_EXIT_TIMEOUT)
    elif all(map(_is_gloo, groups)) or _all_ranks_exit():
        dist.destroy_process_group()
    else:
        _abandon(groups)


def _is_gloo(group: dist.ProcessGroup) -> bool:
    return all(pair.endswith(":gloo") for pair in dist.get_backend_config(group).split(","))


def _abandon(groups: list[dist.ProcessGroup]) -> None:
    """Leaks the groups, because NCCL's destructor can wait for the other ranks too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([group for group in groups if not _is_gloo(group)]))


def _all_ranks_exit() -> bool:
    """Whether every rank gets here within the grace period. A wait that runs out closes gloo's connections."""
    control = _control() if _control else None
    if control is None:
        return False
    note = [torch.zeros(1, device="cpu")]
    try:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()  # a slower rank may still need the collectives that this one has queued
        deadline = time.monotonic() + _GRACE

        def wait(work: dist.Work) -> None:
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.1)))

        if control.rank() == 0:
            for rank in range(1, control.size()):
                wait(control.recv(note, rank, _TAG))
            for rank in range(1, control.size()):
                wait(control.send(note, rank, _TAG))
        else:
            wait(control.send(note, 0, _TAG))
            wait(control.recv(note, 0, _TAG))
    except RuntimeError:
        return False
    return True
