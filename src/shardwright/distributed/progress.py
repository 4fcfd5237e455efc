"""Tracks where this rank is in its training loop. The training thread only writes attributes here.

A *phase* is a forward pass, a backward pass or an optimizer step. One that *communicates* cannot finish on the device
unless every rank runs it too. `monitor.py` publishes this state, and `stalls.py` compares it between ranks.
"""

import sys
import threading
from collections.abc import Callable
from typing import Literal

from torch.compiler import is_compiling

from shardwright.errors import ShardwrightError

FORWARD, BACKWARD, STEP = PHASES = range(3)
# How a rank waits at a barrier. All stop waiting for a rank that cannot come.
# - "timeout": until the job's timeout.
# - "patient": for as long as the absent ranks live, since they may have work to do alone.
# - "wary": as "timeout", but not for ranks that stay in a collective, since scripts often leave this place to one rank.
Wait = Literal["timeout", "patient", "wary"]


class Tracker:
    """The phases that this process is in and has finished. It does nothing until a job of several ranks starts."""

    def __init__(self) -> None:
        self.reset(None)

    def reset(self, diagnose: Callable[[BaseException], ShardwrightError | None] | None) -> None:
        self.diagnose = diagnose
        self.thread = self.autograd_thread = threading.get_ident()
        self.moves = 0  # grows with every change below
        self.running: dict[int, bool] = {}  # the open phases, outermost first, and whether each communicates
        self.finished = [0, 0, 0]  # by phase
        self.communicated = [0, 0, 0]  # those of them that communicated, since the last barrier
        self.turns = 0  # of `CollectiveOrder`, in the latest pass
        self.barrier = ""  # the place of the barrier that this rank waits in
        self.wait: Wait = "timeout"  # at that barrier
        self.arrivals = self.barriers = 0  # barriers come to, and completed
        self.backward = (-1, 0, 0)  # the number of the latest backward pass that has begun

    def enter(self, phase: int, communicates: bool) -> None:
        """Notes that a phase begins. Entering an open phase again can only add that it communicates."""
        if self.diagnose is None or is_compiling():  # a traced counter would recompile the model at every step
            return
        if phase == BACKWARD:
            self.autograd_thread = threading.get_ident()
        else:
            self.thread = threading.get_ident()
        if phase not in self.running:
            self.turns = 0
        self.running[phase] = communicates or self.running.get(phase, False)
        self.moves += 1

    def leave(self, phase: int, finished: bool = True) -> None:
        """Notes that a phase is over. One that raised is not counted, since one rank alone may try it again."""
        if self.diagnose is None or is_compiling() or phase not in self.running:
            return
        communicated = self.running.pop(phase)
        if finished:
            self.finished[phase] += 1
            self.communicated[phase] += communicated
        self.moves += 1

    def fail(self, phase: int, error: BaseException) -> None:
        """Leaves a phase that raised. If the error is the backend's, raises one that names the rank at fault."""
        try:
            if self.diagnose and (named := self.diagnose(error)):
                raise named from error
        finally:
            self.leave(phase, finished=False)

    def number_backward(self, communicates: bool) -> tuple[int, int, int]:
        """Returns a growing number for the pass that begins, on which ranks agree again at each that communicates."""
        level = self.barriers, self.communicated[BACKWARD]
        if communicates:
            return *level, sys.maxsize
        return *level, self.backward[2] + 1 if self.backward[:2] == level else 0

    def take_turn(self) -> None:
        """Notes that the innermost phase starts one more of the collectives that all ranks take in one order."""
        if self.diagnose is None or is_compiling() or not self.running:
            return
        self.running[next(reversed(self.running))] = True
        self.turns += 1
        self.moves += 1

    def enter_barrier(self, place: str, wait: Wait = "timeout") -> None:
        self.arrivals += 1
        self.wait, self.barrier = wait, place
        self.moves += 1

    def leave_barrier(self, completed: bool) -> None:
        self.barrier = ""
        if completed:
            self.barriers += 1
            self.communicated = [0, 0, 0]  # the ranks are level here, whatever each did before
        self.moves += 1


tracker = Tracker()
