"""Keeps each rank's latest `RankStatus` in the job's key-value store, where the other ranks' monitors read it.

It opens a connection of its own, because the job's is locked while the training thread waits on it.
"""

import dataclasses
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TypeVar

import torch.distributed as dist

from shardwright.distributed.stalls import RankStatus

T = TypeVar("T")
RESTARTED = "shardwright/restarted"  # counts, outside any prefix, the ranks that torchrun has started again
_SILENT = "no heartbeat, so killed, stopped, cut off, or in a call that holds the GIL"
_STORE_LOST = "keeps the job's store, which no longer answers, so it has exited, or was killed or stopped"


def key_of(rank: int) -> str:
    return f"progress/{rank}"


def encode(status: RankStatus) -> str:
    return json.dumps(dataclasses.astuple(status))


def _decode(text: bytes) -> RankStatus:
    values: list = [tuple(value) if isinstance(value, list) else value for value in json.loads(text)]
    return RankStatus(*values)


def without_prefixes(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _silence(interval: float) -> float:
    """Returns the seconds without a heartbeat or an answer, after which a rank or the store counts as lost."""
    return max(5 * interval, 1.0)


class StatusStore:
    """Publishes this rank's status and remembers the others'. No method blocks for long, or raises for a lost store."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.size, self.interval = rank, size, 0.0
        base = without_prefixes(store)
        self.in_file = isinstance(base, dist.FileStore)
        self.on_rank_0 = isinstance(base, dist.TCPStore) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self.shared = store  # on rank 0 this keeps the server alive
        self.store = store.clone() if isinstance(base, dist.TCPStore) else store  # type: ignore[attr-defined]
        may_restart = not self.on_rank_0 and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        self.restarted = base.add(RESTARTED, 0) if may_restart else None
        self.seen: dict[int, tuple[RankStatus, float]] = {}  # each with the time when its heartbeat was first read
        self.closed = False
        self.overdue: futures.Future | None = None
        self.calls: queue.SimpleQueue[tuple[Callable, futures.Future] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="shardwright store", daemon=True).start()

    @property
    def answers(self) -> bool:
        return not self.closed and (self.overdue is None or self.overdue.done())

    def _serve(self) -> None:
        while job := self.calls.get():
            call, future = job
            try:
                future.set_result(None if self.closed else call())
            except (RuntimeError, OSError):
                self.closed = True  # torch prints a stack trace for each further attempt
                future.set_result(None)

    def _ask(self, call: Callable[[], T]) -> T | None:
        """Runs a store call on the thread, since one to a stopped server never returns."""
        if not self.answers:
            return None
        future: futures.Future[T] = futures.Future()
        self.calls.put((call, future))
        try:
            return future.result(_silence(self.interval))
        except futures.TimeoutError:
            self.overdue = future
            return None

    def publish(self, status: RankStatus) -> None:
        self.interval = status.interval
        self._ask(lambda: self.store.set(key_of(self.rank), encode(status)))
        if self.on_rank_0 and self.rank != 0:  # its status would be lost with it
            host = self.read([0]).get(0)
            if host and host.ended:
                self._sign_off()

    def read(self, ranks: Iterable[int]) -> dict[int, RankStatus]:
        """Returns the statuses of these ranks. With the store lost, it returns only that of the rank that kept it."""
        ranks = list(ranks)
        texts = self._ask(lambda: self.store.multi_get([key_of(rank) for rank in ranks]))
        if texts is None:
            if not self.on_rank_0 or self.rank == 0:
                return {}
            host = self.seen[0][0] if 0 in self.seen else RankStatus()
            return {0: host if host.ended else dataclasses.replace(host, gone=_STORE_LOST)}
        now, found = time.monotonic(), {}
        for rank, status in zip(ranks, map(_decode, texts), strict=True):
            if rank not in self.seen or self.seen[rank][0].heartbeat != status.heartbeat:
                self.seen[rank] = status, now
            silent = not status.ended and now - self.seen[rank][1] > _silence(status.interval)
            found[rank] = dataclasses.replace(status, gone=_SILENT) if silent else status
        return found

    def read_fresh(self, heartbeat: Callable[[], None]) -> dict[int, RankStatus]:
        """Returns a status of every other rank that is either its last, or newer than this call.

        It calls `heartbeat` while it waits, since other ranks may be waiting for this one's.
        """
        first = self.read(rank for rank in range(self.size) if rank != self.rank)
        found = dict(first)
        while stale := [r for r, status in found.items() if not status.gone and status.heartbeat == first[r].heartbeat]:
            heartbeat()
            time.sleep(self.interval)
            newer = self.read(stale)
            found.update(newer)
            if not newer.keys() >= set(stale):  # the store was lost meanwhile
                break
        return found

    def job_has_restarted(self) -> bool:
        """Whether another node's ranks have been started again since this rank joined the job."""
        if self.restarted is None:
            return False
        return (self._ask(lambda: without_prefixes(self.store).add(RESTARTED, 0)) or 0) > self.restarted

    def _sign_off(self) -> None:
        self._ask(lambda: self.store.add("progress/signed off", 1))
        self.closed = True

    def close(self) -> None:
        """Ends this rank's use of the store. If it keeps the store, it first lets the others read its last status."""
        if self.on_rank_0 and self.rank == 0:
            deadline = time.monotonic() + 2 * self.interval + 0.5
            while time.monotonic() < deadline:
                if self._ask(lambda: self.store.add("progress/signed off", 0)) in (None, self.size - 1):
                    break
                time.sleep(0.02)
            self.closed = True
        else:
            self._sign_off()
        self.calls.put(None)
