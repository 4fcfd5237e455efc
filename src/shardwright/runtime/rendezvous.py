"""A meeting that ranks are free to stay away from."""

import time

from shardwright.runtime.peers import Peers


def all_arrive(peers: Peers, name: str, grace: float) -> bool:
    """Whether every rank comes here within `grace` seconds of the first. All that come get the same answer.

    `name` must be new for each such meeting. Ranks at the same point of a script have had the same number of
    ordinary meetings, which is part of it.
    """
    key, store = f"optional/{peers.meetings}/{name}", peers.store
    if store.add(f"{key}/count", 1) < peers.size:
        deadline, pause = time.monotonic() + min(grace, peers.timeout / 4), 0.001
        while time.monotonic() < deadline and not store.check([f"{key}/verdict"]):
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return store.compare_set(f"{key}/verdict", "", "no") == b"yes"
    return store.compare_set(f"{key}/verdict", "", "yes") == b"yes"
