"""Runs one attempt's ranks on this node under torchrun's agent."""

import logging
import signal
import time
from collections.abc import Callable
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import errors

from shardwright._compat.elastic import LocalRanks, supervised
from shardwright.cli.failures import Report, first_failure

# Seconds between SIGTERM and SIGKILL. Ranks that listen for `should_stop` outlast SIGTERM, and torch would wait 30.
_GRACE = 3
_INTERRUPTS = [name for name in ("SIGINT", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


class Agent:
    """Ends the ranks when one fails or `cancelled()` is true, and passes on whatever is appended to `signals`."""

    def __init__(self, folder: Path, signals: list[int], cancelled: Callable[[], bool]) -> None:
        self.folder, self.signals, self.cancelled = folder, signals, cancelled
        self.passed_on = 0
        self.closed_at: float | None = None
        self.ended_by_us: set[int] = set()  # local ranks

    def run(self, flags: list[str]) -> Report:
        logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
        flags = [*flags, f"--signals-to-handle={','.join(_INTERRUPTS)}", f"--log-dir={self.folder / 'logs'}"]
        command = [str(Path(__file__).with_name("rank.py")), str(self.folder)]
        try:
            with supervised(before_poll=self._before_poll, before_close=self._before_close, grace=_GRACE):
                torchrun.run(torchrun.parse_args([*flags, *command]))
        except errors.ChildFailedError as error:
            statuses = {
                rank: failure.exitcode
                for rank, failure in error.failures.items()
                if failure.local_rank not in self.ended_by_us
            }
            return first_failure(statuses, self.folder, self.closed_at or time.time())
        # A rank that listens for `should_stop` may answer our SIGTERM with a clean exit.
        return first_failure({}, self.folder, self.closed_at or time.time()) if self.ended_by_us else Report()

    def _before_poll(self, ranks: LocalRanks) -> None:
        for number in self.signals[self.passed_on :]:
            self.passed_on += 1
            for process in ranks.processes.values():
                process.send_signal(number)
        if self.cancelled():
            ranks.close()

    def _before_close(self, ranks: LocalRanks) -> None:
        if self.closed_at is None:
            self.closed_at = time.time()
            self.ended_by_us = {rank for rank, process in ranks.processes.items() if process.poll() is None}
