"""What `shardwright launch` starts for each rank: the user's script, with a note left if it fails.

It runs as a file and imports nothing that imports torch, so the script is the first to do so.
"""

import contextlib
import ctypes
import json
import logging
import os
import runpy
import signal
import sys
import threading
import time
import traceback
import types
from pathlib import Path

from shardwright.cli import drop_in, unread

_PARENT_DEATH_SIGNAL = 1  # of prctl
_GRACE = 5.0  # seconds that a failed rank's clean-up may take; it may be waiting for peers


def _run(script: str, as_module: bool) -> None:
    if as_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = os.path.abspath(script)
    exec(compile(Path(script).read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))


def _leave_note(file: Path, rank: str, text: str, **more: str) -> None:
    draft = file.with_name(f"draft-{file.name}")
    with contextlib.suppress(OSError):
        draft.write_text(json.dumps({"rank": int(rank), "time": time.time(), "text": text, **more}))
        draft.replace(file)


class _StallNotes(logging.Handler):
    """Notes which rank this one waits for, since the backend may abort it. An empty note says that the wait is over."""

    def __init__(self, file: Path, rank: str) -> None:
        super().__init__()
        self.file, self.rank = file, rank

    def emit(self, record: logging.LogRecord) -> None:
        if (stall := getattr(record, "stall", None)) is not None:
            _leave_note(self.file, self.rank, "", stall=stall)


def _end_with_launcher() -> None:
    """Ends this process when the launcher ends, even if that is killed."""
    launcher = os.getppid()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # only Linux has prctl
        if ctypes.CDLL(None).prctl(_PARENT_DEATH_SIGNAL, signal.SIGKILL) == 0:
            return

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, name="launcher watch", daemon=True).start()


def _note_preemption(folder: Path) -> None:
    world = sys.modules.get("shardwright.distributed.world")
    if world and world.was_told_to_stop():
        with contextlib.suppress(OSError):
            (folder / "told-to-stop").touch()


def main(folder: Path) -> None:
    _end_with_launcher()
    rank, job = os.environ["RANK"], json.loads((folder / "job.json").read_text())
    # The agent runs one attempt, and knows of no other.
    os.environ.update(TORCHELASTIC_RESTART_COUNT=str(job["attempt"]), TORCHELASTIC_MAX_RESTARTS=str(job["restarts"]))
    sys.argv = job["argv"]
    logging.getLogger("shardwright").addHandler(_StallNotes(folder / f"stall-{rank}", rank))
    if job["drop_in"]:
        drop_in.install()
    elif engine := job["sharding_engine"]:
        unread.refuse_stock_accelerator(f"the engine {engine} would not be used")
    try:
        _run(sys.argv[0], job["module"])
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            sys.exit(128 + signal.SIGINT)
        if isinstance(error, SystemExit) and not error.code:
            return
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        error = error.with_traceback(frames)
        text = "".join(traceback.format_exception(error))
        _leave_note(folder / f"failure-{rank}", rank, text, stall=str(getattr(error, "stall", "")))
        status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        timer = threading.Timer(_GRACE, os._exit, [status])
        timer.daemon = True
        timer.start()
        sys.last_value = error  # as for any uncaught exception; exit handlers read it
        if isinstance(error, SystemExit):
            raise
        sys.excepthook(type(error), error, frames)
        sys.exit(1)
    finally:
        _note_preemption(folder)
        if sys.exc_info()[1] is None:
            unread.warn_if_unread(job["asked"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
