"""The control channel: small exchanges of Python values between ranks, on the host, that never wait for a device.

A *barrier* here is one all-reduce of five integers. It shows that all ranks are at the same *place* (a label such as
"save()", which errors quote), carries a failure from one rank to all, and names the ranks that do not come. Methods
that take a place begin with one; `broadcast` and `all_max` must follow one.
"""

import ctypes
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright._compat.compiler import compiler_is_imported
from shardwright.distributed.monitor import Monitor
from shardwright.distributed.progress import Wait, tracker
from shardwright.distributed.stalls import StallReport, ranks_text
from shardwright.errors import ShardwrightError

T = TypeVar("T")
_SLICE = timedelta(seconds=0.25)  # of a wait, between looks at what the monitor has found
_NO_TIMEOUT = timedelta(days=20)  # gloo needs some
_EVERY_RANK = "Every rank must make this call. Look for an `if` on the rank, or for an error in that rank's log."


def digest(data: object) -> int:
    """Returns a 62-bit hash of `repr(data)`, which is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(data).encode(), digest_size=8).digest(), "little") >> 2


@dataclass(eq=False)
class ControlChannel:
    """One rank's end of the channel, for use by one thread. In a job of one rank every method returns at once."""

    rank: int = 0
    size: int = 1
    group: Any = None  # gloo, and apart from the engines' group so that the two never interleave
    store: Any = None
    timeout: float = 0
    barriers: int = 0  # how many this rank has entered
    monitor: Monitor | None = None  # only the training thread's channel has one
    deadlock: ShardwrightError | None = None  # an abandoned barrier still occupies the group, so no other can follow
    parted: tuple[int, tuple[str, ...]] = (0, ())  # the last barrier that found ranks apart, and their places

    def barrier(
        self, place: str, value: int = 0, failure: BaseException | None = None, hint: str = "", wait: Wait = "timeout"
    ) -> tuple[int, int]:
        """Waits for all ranks, and returns the least and the greatest of their values.

        If any rank brings a `failure`, all raise. `hint` is the fix to name when a rank is absent or elsewhere.
        """
        if self.size == 1:
            if failure:
                raise failure
            return value, value
        if compiler_is_imported():  # a compiled forward may lead here; importing the compiler takes a second
            return torch.compiler.disable(self._barrier)(place, value, failure, hint, wait)
        return self._barrier(place, value, failure, hint, wait)

    def has_parted_from(self, place: str) -> bool:
        """Whether the latest barrier raised because another rank was at this place."""
        return self.parted[0] == self.barriers and place in self.parted[1]

    def _barrier(self, place: str, value: int, failure: BaseException | None, hint: str, wait: Wait) -> tuple[int, int]:
        if self.deadlock:
            raise failure or self.deadlock
        self.barriers += 1
        where = digest(place)
        message = torch.tensor([where, -where, value, -value, self.size - self.rank if failure else 0], device="cpu")
        try:
            if self.monitor:
                self._exchange_watched(self.monitor, message, place, hint, wait)
            else:
                self._exchange(message, place, hint, wait)
        except ShardwrightError as error:
            if failure:
                raise failure from error
            raise
        high_place, low_place, high, low, failed = message.tolist()
        if high_place != -low_place:
            places = self._all_gather(place)
            self.parted = self.barriers, tuple(places)
            other = next(rank for rank, theirs in enumerate(places) if theirs != places[0])
            raise failure or ShardwrightError(
                f"rank 0 is at {places[0]}, but rank {other} is at {places[other]}.",
                hint or "Every rank must make the same calls in the same order; look for an `if` on the rank.",
            )
        if failed:
            self._raise_everywhere(place, self.size - failed, failure)
        return -low, high

    def _start(self, message: torch.Tensor, wait: Wait) -> dist.Work:
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        options.timeout = _NO_TIMEOUT if wait == "patient" else timedelta(seconds=self.timeout)
        return self.group.allreduce([message], options)

    def _exchange(self, message: torch.Tensor, place: str, hint: str, wait: Wait) -> None:
        try:
            self.store.set(f"barriers/{self.rank}", str(self.barriers))
            self._start(message, wait).wait()
        except RuntimeError as error:
            try:
                absent = [rank for rank in range(self.size) if self.store.add(f"barriers/{rank}", 0) < self.barriers]
            except RuntimeError:
                absent = [0]  # it keeps the store
            raise (never_arrived(absent, place, self.timeout, hint) if absent else _left(place, error)) from error

    def _exchange_watched(self, monitor: Monitor, message: torch.Tensor, place: str, hint: str, wait: Wait) -> None:
        """As `_exchange`, but it tells where the absent ranks are, and stops waiting for one that cannot come."""
        work, completed = None, False
        tracker.enter_barrier(place, wait)
        try:
            work = self._start(message, wait)
            while not _completes(work):
                if monitor.deadlock and monitor.deadlock[0] == tracker.arrivals:
                    report = monitor.deadlock[1]
                    monitor.freeze()
                    headline = f"{ranks_text(report.ranks)} did not arrive at {place}, and never will."
                    self.deadlock = report.attach(ShardwrightError(headline, *report.lines, hint or _EVERY_RANK))
                    raise self.deadlock
            completed = True
        except ShardwrightError:
            raise
        except RuntimeError as error:
            if found := monitor.give_up():
                raise found.attach(never_arrived(found.ranks, place, self.timeout, hint, found)) from error
            raise _left(place, error) from error
        finally:
            tracker.leave_barrier(completed)
            if work is not None and not work.is_completed():
                # gloo cannot cancel it, and freeing the group would hold up the exit until the timeout.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self.group, work, message)))

    def _raise_everywhere(self, place: str, first: int, failure: BaseException | None) -> None:
        text = str(failure) if isinstance(failure, ShardwrightError) else f"{type(failure).__name__}: {failure}"
        text = self.broadcast(text, first)
        if isinstance(failure, ShardwrightError):
            raise failure
        raise ShardwrightError(f"rank {first} failed in {place}:", text) from failure

    @contextmanager
    def propagating_errors(self, place: str) -> Iterator[None]:
        """Runs work that has no collectives in it. If it fails on one rank, it raises on all."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        self.barrier(place, failure=failure)

    def gather(self, place: str, value: T) -> list[T]:
        """Returns every rank's value, in rank order, on every rank: an all-gather of objects."""
        self.barrier(place)
        return self._all_gather(value)

    def _all_gather(self, value: T) -> list[T]:
        found = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(found, value, self.group)
        return found

    def broadcast(self, value: T, source: int = 0) -> T:
        """Returns the value of rank `source` on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, self.group, torch.device("cpu"))
        return box[0]

    def all_max(self, values: list[int]) -> list[int]:
        """Returns the greatest of the ranks' values at each index."""
        if self.size == 1 or not values:
            return values
        message = torch.tensor(values, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, self.group)
        return message.tolist()

    def first_difference(self, place: str, facts: dict[str, str]) -> tuple[int, str, str | None, str | None] | None:
        """Compares the ranks' facts, which costs one barrier if they are equal, and then returns None.

        Otherwise it returns the first rank that differs from rank 0, the fact's name, rank 0's value and that rank's.
        """
        mine = digest(facts)
        low, high = self.barrier(place, mine)
        if low == high:
            return None
        first = self.broadcast(facts)
        other, _ = self.barrier(place, self.size if digest(first) == mine else self.rank)
        theirs = self.broadcast(facts, other)
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                return other, name, first.get(name), theirs.get(name)
        index, ours, its = next((i, a, b) for i, (a, b) in enumerate(zip(first, theirs, strict=True)) if a != b)
        return other, f"entry {index}", ours, its


def _completes(work: dist.Work) -> bool:
    """Waits a moment for a collective, and raises its error if it has failed."""
    try:
        work.wait(_SLICE)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def _left(place: str, error: Exception) -> ShardwrightError:
    return ShardwrightError(f"a rank left {place} before the others had finished ({error}).", "See its log.")


def never_arrived(
    ranks: list[int], place: str, timeout: float, hint: str = "", report: StallReport | None = None
) -> ShardwrightError:
    return ShardwrightError(
        f"{ranks_text(ranks)} did not arrive at {place} (timeout={timeout:g} s).",
        *(report.lines if report else []),
        hint or _EVERY_RANK,
        "If the rank is only slow, raise `timeout`.",
    )
