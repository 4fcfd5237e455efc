"""The few lines that shardwright prints, through the `shardwright` logger and `warnings`."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _UnlessConfigured(logging.Handler):
    """Prints to stderr until the program sets up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr)


logger = logging.getLogger("shardwright")
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def warn(message: str) -> None:
    """Warns at the line of the user's program that led here."""
    package, frame, level = os.path.dirname(__file__), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"shardwright: {message}", stacklevel=level)


def size_text(count: float) -> str:
    """Returns a byte count as people read it."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def dtype_text(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def progress(what: str, total: int, show: bool, delay: float = 2.0) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished bytes. A bar appears once the work has taken `delay` seconds."""
    start, done = time.monotonic(), 0
    bar: Any = None

    def advance(count: int) -> None:
        nonlocal bar, done
        done += count
        if bar is None and show and time.monotonic() - start >= delay and logger.isEnabledFor(logging.INFO):
            from rich.console import Console
            from rich.progress import DownloadColumn, Progress

            bar = Progress(*Progress.get_default_columns(), DownloadColumn(True), console=Console(stderr=True))
            bar.add_task(f"shardwright: {what}", total=total)
            bar.start()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()
