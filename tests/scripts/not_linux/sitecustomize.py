"""With this folder on PYTHONPATH, Python lacks the calls that macOS lacks, and Windows's missing signals."""

import ctypes
import os
import signal
import sys

for name in dir(os):
    if name.startswith(
        ("waitid", "sched_getaff", "sched_setaff", "pidfd_", "posix_fa", "fdatasync", "memfd_", "pipe2")
    ):
        delattr(os, name)
for name in ("SIGUSR1", "SIGUSR2", "alarm", "pidfd_send_signal", "sigtimedwait", "sigwaitinfo"):
    delattr(signal, name)

find_function = ctypes.CDLL.__getitem__


def without_prctl(library, name):
    if name == "prctl":
        raise AttributeError(name)
    return find_function(library, name)


def without_proc(event, arguments):
    """Libraries still see /proc, since they see that this is Linux."""
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith("/proc"):
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names and frame.f_back:
            frame = frame.f_back
        if "site-packages" not in frame.f_code.co_filename or "/site-packages/shardwright/" in frame.f_code.co_filename:
            raise FileNotFoundError(arguments[0])


ctypes.CDLL.__getitem__ = without_prctl
sys.addaudithook(without_proc)
