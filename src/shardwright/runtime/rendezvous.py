"""A meeting that ranks are free to stay away from."""

import time

from shardwright.runtime.peers import Peers


class Rendezvous:
    """`name` must be new for each. Ranks at one point of a script have met equally often, which is made part of it."""

    def __init__(self, peers: Peers, name: str) -> None:
        self.peers, self.key = peers, f"optional/{peers.meetings}/{name}"

    def all_arrive(self, grace: float) -> bool:
        """Whether every rank comes within `grace` seconds of the first. All that come get the same answer."""
        store, verdict = self.peers.store, f"{self.key}/verdict"
        if store.add(f"{self.key}/count", 1) == self.peers.size:
            return store.compare_set(verdict, "", "yes") == b"yes"
        deadline, pause = time.monotonic() + min(grace, self.peers.timeout / 4), 0.001
        while time.monotonic() < deadline and not store.check([verdict]):
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return store.compare_set(verdict, "", "no") == b"yes"

    def all_have_come(self) -> bool:
        """Whether they have by now, in time or not."""
        return self.peers.store.add(f"{self.key}/count", 0) == self.peers.size
