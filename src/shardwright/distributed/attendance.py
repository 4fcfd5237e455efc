"""Meetings for calls that a script may wrongly, or on purpose, make on some ranks only, such as `save_pretrained`.

They go through the job's store and run no collective. So a rank can give up waiting, and the job goes on unharmed. It
gives up soon after the monitor shows an absent rank to be waiting somewhere else.
"""

import json
import random
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from shardwright.distributed.control import ControlChannel, digest
from shardwright.distributed.stalls import waits_for
from shardwright.errors import ShardwrightError

PATIENCE = 20.0  # seconds for which one rank alone waits for ranks that are busy in the script
_SETTLED = 3  # heartbeats for which a rank must be seen waiting elsewhere, since a status may be out of date

_calls: Counter[tuple[int, int]] = Counter()  # since the latest barrier: by its number and the place in the script


def require_all_ranks(
    control: ControlChannel, place: str, hint: str, unless: Callable[[], bool] = lambda: False
) -> bool:
    """Does a barrier and returns True, or returns False once `unless` holds. If a rank stays away, it raises."""
    if all_attend(control, place, unless):
        return True
    if unless():
        return False
    raise ShardwrightError(
        f"{place} needs every rank, since the weights are sharded, and not all of them have called it.",
        hint,
        "If a rank is only slow, call sw.world().barrier() first.",
    )


def all_attend(control: ControlChannel, place: str, unless: Callable[[], bool] = lambda: False) -> bool:
    """Does a barrier and returns True, or returns False once `unless` holds or a rank stays away."""
    if control.size == 1:
        return True
    store, key = control.store, f"attendance/{control.barriers}/{place}"
    store.add(key, 1)

    def has_company() -> bool:  # the main rank is often late, since it logs and uploads
        return control.rank != 0 or store.add(key, 0) > 1

    others = (rank for rank in range(control.size) if rank != control.rank)
    with suppress(RuntimeError):  # the store has gone with the rank that kept it
        _wait(control, lambda: store.add(key, 0) == control.size or unless(), others, has_company)
    if _withdraw(control, key):
        return False
    # The main rank may have done that call alone and come to its next, before this rank has noticed.
    is_behind = unless()
    if control.barrier(place, is_behind)[1]:
        return not is_behind and all_attend(control, place, unless)
    return True


def _withdraw(control: ControlChannel, key: str) -> bool:
    """Takes this rank's arrival back, unless all ranks have come by now."""
    with suppress(RuntimeError):
        while control.store.add(key, 0) < control.size:
            # One rank leaves at a time, or it could take another's lower count for its own doing.
            has_turn = control.store.add(f"{key}/leaving", 1) == 1
            count = control.store.add(key, 0)
            fewer = str(count - 1)
            left = (
                has_turn
                and count < control.size
                and control.store.compare_set(key, str(count), fewer) == fewer.encode()
            )
            control.store.add(f"{key}/leaving", -1)
            if left:
                return True
            time.sleep(random.SystemRandom().uniform(0, 0.001 * control.size))
        return False
    return True


class Errand:
    """Work that the main rank does for all ranks that make the same call. It never waits for them, as none may come.

    Ranks are in the same call if they came through the same lines of the script, as often, since their last barrier.
    """

    def __init__(self, control: ControlChannel) -> None:
        lines = digest([line for _, line in traceback.walk_stack(None)])
        for earlier in [key for key in _calls if key[0] != control.barriers]:
            del _calls[earlier]
        _calls[control.barriers, lines] += 1
        self.control, self.key = control, f"errand/{control.barriers}/{lines}/{_calls[control.barriers, lines]}"

    def run(self, work: Callable[[], Any]) -> None:
        """On the main rank, does the work and publishes its result, which is JSON data, or its failure."""
        store = self.control.store
        store.set(self.key, "begun")
        try:
            result = work()
        except BaseException as error:
            store.set(f"{self.key}/end", json.dumps({"failure": f"{type(error).__name__}: {error}"}))
            raise
        store.set(f"{self.key}/end", json.dumps({"result": result}))

    def has_begun(self) -> bool:
        with suppress(RuntimeError):
            return self.control.store.check([self.key])
        return False

    def result(self, place: str) -> Any:
        """On another rank, waits for the work's result. Returns None if the main rank does not make this call."""
        control, end = self.control, f"{self.key}/end"
        if not _wait(control, self.has_begun, [0], lambda: False):
            return None
        try:
            _wait(control, lambda: control.store.check([end]), [], lambda: True)
            report = json.loads(control.store.get(end)) if control.store.check([end]) else {"failure": "it timed out"}
        except RuntimeError:  # it has reached the end of its script, and the store has gone with it
            return None
        if "failure" in report:
            raise ShardwrightError(f"rank 0 failed in {place}:", report["failure"])
        return report["result"]


def _wait(
    control: ControlChannel, done: Callable[[], bool], awaited: Iterable[int], is_patient: Callable[[], bool]
) -> bool:
    """Polls `done`. It stops if an awaited rank has gone on, and after `PATIENCE` or, if patient, the job's timeout."""
    monitor, ranks = control.monitor, list(awaited)
    start = looked = time.monotonic()
    pause, waiting_since = 0.0005, dict[int, int]()
    while not done():
        now = time.monotonic()
        if now - start > control.timeout or (now - start > PATIENCE and not is_patient()):
            return done()
        if monitor and ranks and now - looked > monitor.interval / 2:
            looked, statuses = now, monitor.statuses.read(ranks)
            waiting_since = {
                rank: waiting_since.get(rank, status.heartbeat)
                for rank, status in statuses.items()
                if waits_for(status, monitor.latest)
            }
            is_stuck = any(statuses[rank].heartbeat - first >= _SETTLED for rank, first in waiting_since.items())
            if is_stuck or any(status.ended for status in statuses.values()):
                return done()
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return True
