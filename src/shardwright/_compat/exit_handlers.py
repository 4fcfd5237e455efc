"""Python's exit handlers, for a process that must leave through `os._exit`, which skips them."""

import atexit

from shardwright._compat.probes import require_attributes


def run_exit_handlers() -> None:
    """Runs every handler that is registered, the latest first."""
    atexit._run_exitfuncs()


def check() -> None:
    require_attributes(atexit, "_run_exitfuncs")
