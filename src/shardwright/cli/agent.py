"""Runs one attempt's ranks on this node under torchrun's agent. The private names of it that we use are here."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
from torch.distributed.elastic.multiprocessing import api, errors

from shardwright.cli.failures import Report, first_failure

_GRACE = 3  # seconds between SIGTERM and SIGKILL for the ranks that are left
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
            with self._hooks():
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

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        wait, close = api.PContext.wait, api.PContext.close

        def on_each_poll(ranks: api.SubprocessContext, timeout: float = -1, period: float = 1) -> object:
            for number in self.signals[self.passed_on :]:
                self.passed_on += 1
                for handler in ranks.subprocess_handlers.values():
                    handler.proc.send_signal(number)
            if self.cancelled():
                ranks.close()
            return wait(ranks, timeout, period)

        def close_soon(ranks: api.SubprocessContext, death_sig: signal.Signals | None = None, timeout: int = 0) -> None:
            if self.closed_at is None:
                self.closed_at = time.time()
                self.ended_by_us = {
                    rank for rank, each in ranks.subprocess_handlers.items() if each.proc.poll() is None
                }
            # Ranks that listen for `should_stop` outlast SIGTERM, and the agent would wait half a minute for them.
            close(ranks, death_sig, _GRACE)

        with ExitStack() as stack:
            for owner, name, hook in (
                (api.PContext, "wait", on_each_poll),
                (api.PContext, "close", close_soon),
                (SimpleElasticAgent, "_exit_barrier", lambda _: None),  # it would not hear of another node's failure
            ):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, hook)
            yield
