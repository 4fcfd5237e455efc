"""A thread on each rank that publishes where the rank is, and names the ranks that it waits for.

A backend's timeout names nobody, and may leave through a plain `loss.backward()` or abort the process. So the thread
logs its account shortly before that timeout. Where the error can be caught, `diagnose` gives the same account.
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
from types import FrameType

import torch.distributed as dist

from shardwright.distributed import stacks
from shardwright.distributed.board import Board
from shardwright.distributed.progress import BACKWARD, PHASES, tracker
from shardwright.distributed.stalls import ADVICE, Account, Record, account_for, is_ahead, never_arrives, waits_for
from shardwright.errors import ShardwrightError
from shardwright.log import logger

_WATCHED = 8  # a waiting rank polls only the next few, in a ring; the ranks just before a culprit find it
_GLOO_FAILURE = re.compile(r"gloo/transport|Timed out waiting \d+ms")  # gloo raises a bare RuntimeError


def _from_backend(error: BaseException | None) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and bool(_GLOO_FAILURE.search(str(error))))


def _nearly(timeout: float) -> float:
    """Seconds of waiting after which to log, leaving time to ask the other ranks."""
    return timeout - min(0.3 * timeout, 60.0)


class Monitor:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, backend_timeout: float) -> None:
        self.rank, self.pid = rank, os.getpid()
        self.timeout, self.backend_timeout = timeout, backend_timeout  # of barriers, and of all other collectives
        self.board = Board(store, rank, size)
        self.watched = [(rank + offset) % size for offset in range(1, min(size, _WATCHED + 1))]
        self.deadlock: tuple[int, Account] | None = None  # a barrier that cannot complete, by its number
        self.reported: tuple[int, ...] | None = None  # `_completed()` when this rank last named another
        self.heartbeats = itertools.count(1)
        self.lock = threading.Lock()  # of the fields that `_sample` writes
        self.moves, self.instruction = -1, (0, 0)
        self.moved_at = self.stirred_at = time.monotonic()
        self.frame: FrameType | None = None
        self.latest = Record()
        self.failed: Record | None = None  # where this rank was when a collective failed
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
        longest = 10.0 if self.board.in_file else min(max(self.board.size / 256, 0.5), 2.0)
        return max(min(longest, self.timeout / 20, self.backend_timeout / 20), 0.05)

    def set_timeout(self, timeout: float) -> None:
        self.timeout = self.backend_timeout = timeout
        self.wake.set()

    def _completed(self) -> tuple[int, ...]:
        return tracker.barriers, *tracker.communicated

    def _sample(self) -> Record:
        """Returns this rank's record as of now."""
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
            instruction = (id(stack[0]), stack[0].f_lasti) if stack else (0, 0)
            if moves != self.moves:
                self.moved_at = self.stirred_at = now
            elif instruction != self.instruction:
                self.stirred_at = now
            # While the frame is held no other gets its id, so a loop of collectives cannot pass for one long wait.
            self.frame = stack[0] if stack and blocked and moves == self.moves else None
            self.moves, self.instruction = moves, instruction
            self.latest = Record(
                phase=next(reversed(running), None),
                barrier=tracker.barrier,
                line=stacks.script_line(stack),
                finished=tuple(tracker.finished),
                position=position,
                turns=tracker.turns,
                arrivals=tracker.arrivals,
                barriers=tracker.barriers,
                blocked=blocked,
                gave_up=self.reported is not None,
                idle=round(now - self.moved_at, 2),
                still=round(now - self.stirred_at, 2),
            )
            return self.latest

    def _publish(self, record: Record) -> None:
        self.board.publish(replace(record, heartbeat=next(self.heartbeats), interval=self.interval))

    def _run(self) -> None:
        while not self.closing:
            if self.reported not in (None, self._completed()):
                self.reported = self.failed = None
                logger.info("shardwright: rank %d no longer waits.", self.rank, extra={"stall": ""})
            mine = self._sample()
            self._publish(self.failed or mine)
            if self.board.job_has_restarted():
                # With fixed node numbers torchrun tells no other node, and NCCL would wait for the whole timeout.
                logger.error("shardwright: another node has restarted its ranks, so rank %d ends too.", self.rank)
                os._exit(1)
            if mine.idle:
                self._look_around(mine)
            self.wake.wait(self.interval)
            self.wake.clear()

    def _look_around(self, mine: Record) -> None:
        """Checks on the watched ranks, for a rank that has not moved since the last heartbeat."""
        timeout = self.timeout if mine.barrier else self.backend_timeout
        if self.failed or not (mine.blocked or mine.idle >= _nearly(timeout)):
            return
        others = self.board.read(self.watched).values()
        if any(never_arrives(mine, other) for other in others):
            if (self.deadlock is None or self.deadlock[0] != mine.arrivals) and (account := self._account(mine)):
                self.deadlock = mine.arrivals, account
        elif self.reported is None and any(self._is_overdue(mine, other, timeout) for other in others):
            account = self._account(mine)
            if account and tracker.moves == self.moves and not self.failed:
                self._log(account, f"rank {self.rank} has waited {mine.idle:.0f} s (timeout={timeout:g} s).")

    def _is_overdue(self, mine: Record, other: Record, timeout: float) -> bool:
        if mine.barrier:
            return waits_for(mine, other) and mine.idle >= _nearly(timeout)
        if is_ahead(mine, other):
            return mine.idle >= _nearly(timeout) or other.ended
        return waits_for(mine, other) and mine.still >= _nearly(timeout)

    def _account(self, mine: Record) -> Account | None:
        others = self.board.survey(lambda: self._publish(self.failed or self._sample()))
        return account_for(self.rank, {**others, self.rank: mine})

    def _log(self, account: Account, detail: str) -> None:
        self.reported = self._completed()
        logger.error("shardwright: %s\n  %s\n  %s", account, detail, ADVICE, extra={"stall": str(account)})

    def freeze(self, mine: Record | None = None) -> Record:
        """Lets the other ranks go on seeing this one where it waited, so that they do not blame it for leaving."""
        mine = replace(mine or self._sample(), blocked=True, gave_up=True)
        self.failed, self.reported = mine, self._completed()
        self._publish(mine)
        return mine

    def give_up(self, mine: Record | None = None) -> Account | None:
        """Returns the account of a collective that has failed."""
        return self._account(self.freeze(mine))

    def diagnose(self, error: BaseException) -> ShardwrightError | None:
        """Returns an error that names the rank at fault, in place of one from the backend."""
        if os.getpid() != self.pid or not _from_backend(error):
            return None
        mine = self._sample()
        if mine.phase is None:  # autograd has unwound by now
            mine = replace(mine, phase=BACKWARD)
        account = self.give_up(mine)
        return account.attach(ShardwrightError(str(account), ADVICE)) if account else None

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
        mine = replace(self._sample(), line=_line_of(error) or last.line, blocked=False)
        if self.reported is None and (_from_backend(error) or (error is None and tracker.running.get(BACKWARD))):
            mine = replace(mine, phase=BACKWARD if BACKWARD in tracker.running else None)
            account = self.give_up(mine)
            # Without the backend's error at hand, the pass may have raised for a cause of this rank's own.
            others = self.board.read(account.ranks).values() if account else []
            if account and (error or any(other.gone and is_ahead(mine, other) for other in others)):
                self._log(account, f"A collective has failed on rank {self.rank}.")
        how = "reached the end of its script or called exit()" if error is None else f"raised {type(error).__name__}"
        self._publish(replace(self.failed or mine, gone=how, ended=True))
        self.board.close()
        self.frame = None
        tracker.reset(None)


def _line_of(error: BaseException | None) -> str:
    trace, stack = error.__traceback__ if error else None, []
    while trace:
        stack.append(trace.tb_frame)
        trace = trace.tb_next
    return stacks.script_line(stack[::-1])
