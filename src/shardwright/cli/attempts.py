"""Makes the launchers of all nodes start, end and restart their ranks together.

An attempt is one start of all ranks. torchrun's agents count restarts separately, and with fixed node numbers never
hear of each other's failures. So each launcher runs its agent for one attempt, and they agree on the rest through the
store on node 0. An attempt has these keys there:

    seat/N     node N is ready
    begun      node 0 has seen all seats taken
    failed     some node's ranks have failed, so all nodes must end theirs
    report/N   how it ended on node N
    heard      counts the nodes that have read the reports
"""

import dataclasses
import json
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from shardwright.cli.failures import Evidence, Report, combine
from shardwright.cli.nodes import Shape
from shardwright.distributed import addresses
from shardwright.distributed.store import open_client, open_server
from shardwright.errors import ShardwrightError, listing

_PREFIX = "shardwright-launch"
_JOIN_TIMEOUT = 600.0  # seconds for all nodes to arrive
_FINISH_TIMEOUT = 300.0  # for the other nodes' ranks to end, after this node's have succeeded
_REPORT_TIMEOUT = 15.0  # for the other nodes to end their ranks after a failure
_HEARD_TIMEOUT = 3.0
_POLL = 0.1
_ADVICE = "Start the launcher on every node, with a --rdzv-endpoint that names node 0 and that every node reaches."


class Nodes:
    """This launcher's connection to the others. `check_cancelled` is called during long waits, and may raise."""

    def __init__(self, shape: Shape, check_cancelled: Callable[[], None]) -> None:
        self.shape, self.check_cancelled = shape, check_cancelled
        server = self._serve()
        self.node_rank = 0 if server else shape.node_rank
        try:
            self.store = server or open_client(shape.host, shape.port, _JOIN_TIMEOUT, _ADVICE, check_cancelled)
        except (RuntimeError, OSError) as error:
            raise self.lost(error) from error

    def _serve(self) -> dist.TCPStore | None:
        """Starts the store if this is node 0. The agent and the ranks share it."""
        shape = self.shape
        if shape.node_rank is None:
            if shape.host != socket.gethostname() and not addresses.is_this_machine(shape.host):
                return None
        elif shape.node_rank != 0:
            return None
        try:
            return open_server(shape.host, shape.port, _JOIN_TIMEOUT, loopback=shape.nnodes == 1, multi_tenant=True)
        except (RuntimeError, OSError) as error:
            if shape.node_rank is None:  # another launcher on this machine was first
                return None
            fix = "Leave out --rdzv-endpoint." if shape.nnodes == 1 else "Give --rdzv-endpoint a free port of node 0."
            raise ShardwrightError(f"port {shape.port} is not free ({error}).", fix) from error

    def lost(self, cause: object) -> ShardwrightError:
        where = f"{self.shape.host}:{self.shape.port}"
        return ShardwrightError(f"the nodes did not meet, or lost each other, at {where} ({cause}).", _ADVICE)

    def join(self, number: int) -> "Attempt":
        """Waits until all nodes are ready for this attempt. A launcher that finds every seat taken is a spare."""
        keys = dist.PrefixStore(f"{_PREFIX}/{number}", self.store)
        seats = [f"seat/{each}" for each in range(self.shape.nnodes)]
        node = _take_free_seat(keys, seats) if self.node_rank is None else self.node_rank
        if node == len(seats) or (self.node_rank is not None and keys.check(["begun"])):
            return Attempt(keys, node, len(seats), late=True)
        keys.set(seats[node], "taken")
        deadline = time.monotonic() + _JOIN_TIMEOUT
        try:
            while not keys.check(seats if node == 0 else ["begun"]):
                self.check_cancelled()
                if time.monotonic() > deadline:
                    absent = [each for each, seat in enumerate(seats) if not keys.check([seat])]
                    raise self.lost(f"node {listing(absent)} did not come in {_JOIN_TIMEOUT:g} s")
                time.sleep(_POLL)
        except BaseException:
            with suppress(RuntimeError):
                keys.delete_key(seats[node])  # so that the others wait for a replacement
            raise
        if node == 0:
            if number:
                self._forget_dead_ranks()
            keys.set("begun", "")
        return Attempt(keys, node, self.shape.nnodes, late=False)

    def _forget_dead_ranks(self) -> None:
        """A process group that the script starts itself would find their addresses."""
        for key in self.store.list_keys():
            if not key.startswith(_PREFIX):
                self.store.delete_key(key)


def _take_free_seat(keys: dist.Store, seats: list[str]) -> int:
    """Returns the number of the first free seat after node 0's, or the number of seats if none is free."""
    token = uuid.uuid4().hex
    for node in range(1, len(seats)):
        if keys.compare_set(seats[node], "", token).decode() == token:
            return node
    return len(seats)


class Attempt:
    """Watches the other nodes during one attempt, on a thread, since a call to a store that is cut off never returns.

    A launcher is `late` if the attempt began without it. It is then a spare, or replaces the launcher of its node.
    """

    def __init__(self, keys: dist.Store, node: int, nnodes: int, late: bool) -> None:
        self.keys, self.node, self.nnodes, self.late = keys, node, nnodes, late
        self.failed = False  # on any node
        self.own: Report | None = None
        self.reports: dict[int, Report] = {}
        self.wake = threading.Event()
        self.closing = False
        self.thread = threading.Thread(target=self._watch, name="shardwright nodes", daemon=True)
        self.thread.start()

    @property
    def is_spare(self) -> bool:
        return self.node >= self.nnodes

    def conclude(self, own: Report, check_cancelled: Callable[[], None] = lambda: None) -> Report:
        """Tells the other nodes how this one's ranks ended, and returns how the attempt did."""
        self.own = own
        self.wake.set()
        deadline = time.monotonic() + (float("inf") if self.is_spare else _FINISH_TIMEOUT)
        try:
            while self.thread.is_alive() and time.monotonic() < deadline:
                if self.failed or own.status:
                    deadline = min(deadline, time.monotonic() + _REPORT_TIMEOUT)
                check_cancelled()
                self.thread.join(_POLL)
        finally:
            self.closing = True
            self.thread.join(1)
        reports = {**self.reports, self.node: self.reports.get(self.node, own)}
        return combine(report for _, report in sorted(reports.items()))

    def _watch(self) -> None:
        try:
            self._exchange_reports()
        except RuntimeError:
            if 0 in self.reports:  # node 0 has had its say, and ranks here may work on without it
                return
            account = "node 0 is gone: its launcher was killed, or the connection to it broke."
            self.reports[0] = Report(status=1, account=account, evidence=Evidence.CAUSE, final=True)
            self.failed = True

    def _exchange_reports(self) -> None:
        told = self.is_spare
        while not self.closing and not (told and len(self.reports) == self.nnodes):
            if self.own and not told:
                self.keys.compare_set(f"report/{self.node}", "", json.dumps(dataclasses.asdict(self.own)))
                if self.own.status:
                    self.keys.set("failed", "")
                told = True
            self.failed = self.keys.check(["failed"])
            awaited = range(self.nnodes) if told else [0]
            for node in awaited:
                if node not in self.reports and self.keys.check([f"report/{node}"]):
                    self.reports[node] = Report(**json.loads(self.keys.get(f"report/{node}")))
            if len(self.reports) < self.nnodes or not told:
                self.wake.wait(_POLL if self.failed else max(_POLL, self.nnodes / 100))
                self.wake.clear()
        if not self.late:
            self.keys.add("heard", 1)
        deadline = time.monotonic() + _HEARD_TIMEOUT  # the store ends with node 0
        while self.node == 0 and not self.closing and time.monotonic() < deadline:
            if self.keys.add("heard", 0) >= self.nnodes:
                break
            time.sleep(0.02)
