"""Python runs its exit handlers on request, also from inside one of them."""

import subprocess
import sys

from shardwright._compat import exit_handlers

SCRIPT = """
import atexit, os
from shardwright._compat.exit_handlers import run_exit_handlers

def fail():
    atexit.unregister(fail)
    run_exit_handlers()
    os._exit(3)

atexit.register(os.write, 1, b"first")
atexit.register(os.write, 1, b"second ")
atexit.register(fail)
"""


def test_a_handler_can_run_the_others_and_then_set_the_status():
    exit_handlers.check()
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, timeout=60)
    assert (done.stdout, done.returncode) == (b"second first", 3)
