"""A thread on each rank that publishes where the rank is, and names the ranks that it waits for.

A backend's timeout names nobody, and may leave through a plain `loss.backward()` or abort the process. So the thread
logs its report shortly before that timeout. Where the error can be caught, `diagnose` gives the same report.
"""

import atexit
import itertools
import multiprocessing.util
import os
import re
import sys
import threading
import time
from dataclasses import replace

import torch.distributed as dist

from shardwright.distributed import stacks
from shardwright.distributed.progress import BACKWARD, PHASES, tracker
from shardwright.distributed.stalls import (
    ADVICE,
    RankStatus,
    StallReport,
    explain_stall,
    is_absent,
    is_ahead,
    is_held,
    never_arrives,
    waits_for,
)
from shardwright.distributed.status_store import StatusStore
from shardwright.errors import ShardwrightError
from shardwright.log import logger

_WATCHED = 8  # a waiting rank polls only the next few, in a ring; the ranks just before a culprit find it
_GLOO_FAILURE = re.compile(r"gloo/transport|Timed out waiting \d+ms")  # gloo raises a bare RuntimeError


def _from_backend(error: BaseException | None) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and bool(_GLOO_FAILURE.search(str(error))))


def _nearly(timeout: float) -> float:
    """Returns the seconds of waiting after which to log, leaving time to ask the other ranks."""
    return timeout - min(0.3 * timeout, 60.0)


class Monitor:
    """Publishes this rank's status at each heartbeat, and reads the other ranks' while this one does not move."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, backend_timeout: float) -> None:
        self.rank, self.pid = rank, os.getpid()
        self.timeout, self.backend_timeout = timeout, backend_timeout  # of barriers, and of all other collectives
        self.statuses = StatusStore(store, rank, size)
        self.watched = [(rank + offset) % size for offset in range(1, min(size, _WATCHED + 1))]
        self.deadlock: tuple[int, StallReport] | None = None  # a barrier that cannot complete, by its number
        self.reported: tuple[int, ...] | None = None  # `_completed()` when this rank last named another
        self.heartbeats = itertools.count(1)
        self.lock = threading.Lock()  # of the fields that `_sample` writes
        self.moves, self.instruction = -1, (0, 0)
        self.moved_at = self.stirred_at = time.monotonic()
        self.latest = RankStatus()
        self.failed: RankStatus | None = None  # where this rank was when a collective failed
        self.closing, self.wake = False, threading.Event()
        tracker.reset(self.diagnose)
        self.thread = threading.Thread(target=self._run, name="shardwright monitor", daemon=True)
        self.thread.start()
        atexit.register(self.close)
        if multiprocessing.parent_process():  # such a child may skip `atexit`
            multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    @property
    def interval(self) -> float:
        """Seconds between heartbeats. A store in a file keeps every one of them."""
        longest = 10.0 if self.statuses.in_file else min(max(self.statuses.size / 256, 0.5), 2.0)
        return max(min(longest, self.timeout / 20, self.backend_timeout / 20), 0.05)

    def set_timeout(self, timeout: float) -> None:
        self.timeout = self.backend_timeout = timeout
        self.wake.set()

    def _completed(self) -> tuple[int, ...]:
        return tracker.barriers, *tracker.communicated

    def _sample(self) -> RankStatus:
        """Returns this rank's status as of now."""
        with self.lock:
            now, moves, running = time.monotonic(), tracker.moves, tracker.running.copy()
            threads = [tracker.autograd_thread, tracker.thread] if BACKWARD in running else [tracker.thread]
            stack = stacks.stack_of(*threads)
            position = tuple(2 * tracker.communicated[phase] + running.get(phase, False) for phase in PHASES)
            if stacks.runs_backward(stack):
                running.setdefault(BACKWARD, False)
            else:
                running.pop(BACKWARD, None)  # nothing tells the tracker when a plain `loss.backward()` raises
            blocked = bool(tracker.barrier) or stacks.in_collective(stack, any(running.values()))
            instruction = stack[0].instruction if stack else (0, 0)
            # A new frame may get an old one's id, and a loop of collectives must not pass for one long wait.
            is_new_wait = blocked and stacks.mark_innermost(threads[0])
            if moves != self.moves:
                self.moved_at = self.stirred_at = now
            elif is_new_wait or instruction != self.instruction:
                self.stirred_at = now
            self.moves, self.instruction = moves, instruction
            self.latest = RankStatus(
                phase=next(reversed(running), None),
                barrier=tracker.barrier,
                source_line=stacks.script_line(stack),
                finished=tuple(tracker.finished),
                position=position,
                turns=tracker.turns,
                arrivals=tracker.arrivals,
                barriers=tracker.barriers,
                backward=tracker.backward,
                blocked=blocked,
                gave_up=self.reported is not None,
                idle=round(now - self.moved_at, 2),
                still=round(now - self.stirred_at, 2),
            )
            return self.latest

    def _publish(self, status: RankStatus) -> None:
        self.statuses.publish(replace(status, heartbeat=next(self.heartbeats), interval=self.interval))

    def _run(self) -> None:
        while not self.closing:
            if self.reported not in (None, self._completed()):
                self.reported = self.failed = None
                logger.info("shardwright: rank %d no longer waits.", self.rank, extra={"stall": ""})
            mine = self._sample()
            self._publish(self.failed or mine)
            if self.statuses.job_has_restarted():
                # With fixed node numbers torchrun tells no other node, and NCCL would wait for the whole timeout.
                logger.error("shardwright: another node has restarted its ranks, so rank %d ends too.", self.rank)
                os._exit(1)
            if mine.idle:
                self._look_around(mine)
            self.wake.wait(self.interval)
            self.wake.clear()

    def _look_around(self, mine: RankStatus) -> None:
        """Checks on the watched ranks, for a rank that has not moved since the last heartbeat."""
        timeout = self.timeout if mine.barrier else self.backend_timeout
        if self.failed or not (mine.blocked or mine.idle >= _nearly(timeout)):
            return
        others = list(self.statuses.read(self.watched).values())
        if any(never_arrives(mine, other) for other in others) or self._waits_in_vain(mine, others):
            if (self.deadlock is None or self.deadlock[0] != mine.arrivals) and (report := self._explain(mine)):
                self.deadlock = mine.arrivals, report
        elif self.reported is None and any(self._is_overdue(mine, other, timeout) for other in others):
            report = self._explain(mine)
            if report and tracker.moves == self.moves and not self.failed:
                self._log(report, f"rank {self.rank} has waited {mine.idle:.0f} s (timeout={timeout:g} s).")

    def _waits_in_vain(self, mine: RankStatus, others: list[RankStatus]) -> bool:
        """Whether a patient or a wary barrier should end, for which `never_arrives` has no proof."""
        absent = [other for other in others if mine.barrier and is_absent(mine, other)]
        if tracker.wait == "patient":
            return any(other.gone for other in absent)  # no timeout would end the wait for a silent rank
        if tracker.wait == "wary" and absent and all(map(is_held, absent)) and mine.idle >= 1:
            everyone = self.statuses.read(rank for rank in range(self.statuses.size) if rank != self.rank).values()
            return all(is_held(other) for other in everyone if is_absent(mine, other))
        return False

    def _is_overdue(self, mine: RankStatus, other: RankStatus, timeout: float) -> bool:
        if mine.barrier:
            return tracker.wait != "patient" and waits_for(mine, other) and mine.idle >= _nearly(timeout)
        if is_ahead(mine, other):
            return mine.idle >= _nearly(timeout) or other.ended
        return waits_for(mine, other) and mine.still >= _nearly(timeout)

    def _explain(self, mine: RankStatus) -> StallReport | None:
        others = self.statuses.read_fresh(lambda: self._publish(self.failed or self._sample()))
        return explain_stall(self.rank, {**others, self.rank: mine})

    def _log(self, report: StallReport, detail: str) -> None:
        self.reported = self._completed()
        logger.error("shardwright: %s\n  %s\n  %s", report, detail, ADVICE, extra={"stall": str(report)})

    def freeze(self, mine: RankStatus | None = None) -> RankStatus:
        """Lets the other ranks go on seeing this one where it waited, so that they do not blame it for leaving."""
        mine = replace(mine or self._sample(), blocked=True, gave_up=True)
        self.failed, self.reported = mine, self._completed()
        self._publish(mine)
        return mine

    def give_up(self, mine: RankStatus | None = None) -> StallReport | None:
        """Returns the report of a collective that has failed."""
        return self._explain(self.freeze(mine))

    def diagnose(self, error: BaseException) -> ShardwrightError | None:
        """Returns an error that names the rank at fault, in place of one from the backend."""
        if os.getpid() != self.pid or not _from_backend(error):
            return None
        mine = self._sample()
        if mine.phase is None:  # autograd has unwound by now
            mine = replace(mine, phase=BACKWARD)
        report = self.give_up(mine)
        return report.attach(ShardwrightError(str(report), ADVICE)) if report else None

    def close(self) -> None:
        """Publishes that this rank has ended. If it ends because another has, it says so first."""
        atexit.unregister(self.close)
        if self.closing or os.getpid() != self.pid:
            return
        last, error = self.latest, getattr(sys, "last_value", None) or sys.exc_info()[1]
        if isinstance(error, SystemExit):
            error = None
        self.closing = True
        self.wake.set()
        self.thread.join()
        mine = replace(self._sample(), source_line=_line_of(error) or last.source_line, blocked=False)
        if self.reported is None and (_from_backend(error) or (error is None and tracker.running.get(BACKWARD))):
            mine = replace(mine, phase=BACKWARD if BACKWARD in tracker.running else None)
            report = self.give_up(mine)
            # Without the backend's error at hand, the pass may have raised for a cause of this rank's own.
            others = self.statuses.read(report.ranks).values() if report else []
            if report and (error or any(other.gone and is_ahead(mine, other) for other in others)):
                self._log(report, f"A collective has failed on rank {self.rank}.")
        how = "reached the end of its script or called exit()" if error is None else f"raised {type(error).__name__}"
        self._publish(replace(self.failed or mine, gone=how, ended=True))
        self.statuses.close()
        tracker.reset(None)


def _line_of(error: BaseException | None) -> str:
    trace, stack = error.__traceback__ if error else None, []
    while trace:
        stack.append(stacks.Call.of(trace.tb_frame))
        trace = trace.tb_next
    return stacks.script_line(stack[::-1])
