"""Finds out whether every rank has news at the start of a backward pass, at no cost to a rank that has none.

A collective cannot, since it needs them all. So a rank with news signs in at the job's store, and waits until all have,
or until one is seen by its heartbeat to have gone on without. Each rank watches only the next, in a ring.
"""

import time

from shardwright.distributed.control import ControlChannel, never_arrived
from shardwright.distributed.progress import tracker

_POLL = 0.005  # seconds
_PLACE = "a backward pass with new gradient hooks"


def roll_call(control: ControlChannel, communicates: bool, has_news: bool) -> bool:
    """Returns whether all ranks have news. Each calls it once as a pass begins, and all get the same answer."""
    number = tracker.number_backward(communicates)
    if not has_news or control.monitor is None:
        tracker.backward = number
        return has_news
    store, key = control.store, "roll call/" + "/".join(map(str, number))
    store.set(f"{key}/{control.rank}", "")
    store.add(key, 1)
    tracker.backward = number  # only now, or a watcher would take this rank for absent
    watched, deadline = (control.rank + 1) % control.size, time.monotonic() + control.timeout
    while store.add(key, 0) < control.size:
        status = control.monitor.statuses.read([watched]).get(watched)
        has_passed = status and (status.backward >= number or status.arrivals > tracker.arrivals or status.ended)
        if has_passed and not store.check([f"{key}/{watched}"]):
            store.set(f"{key}/absent", "")
        if store.check([f"{key}/absent"]):
            return False
        if time.monotonic() > deadline:
            absent = [rank for rank in range(control.size) if not store.check([f"{key}/{rank}"])]
            raise never_arrived(absent, _PLACE, control.timeout)
        time.sleep(_POLL)
    return True
