"""A barrier that ranks are free to stay away from."""

import time

from shardwright.distributed.control import ControlChannel


class Rendezvous:
    """`name` must be new for each. Ranks at one point of a script have met equally often, which is made part of it."""

    def __init__(self, control: ControlChannel, name: str) -> None:
        self.control, self.key = control, f"optional/{control.barriers}/{name}"

    def all_arrive(self, grace: float) -> bool:
        """Whether every rank comes within `grace` seconds of the first. All that come get the same answer."""
        store, verdict = self.control.store, f"{self.key}/verdict"
        if store.add(f"{self.key}/count", 1) == self.control.size:
            return store.compare_set(verdict, "", "yes") == b"yes"
        deadline, pause = time.monotonic() + min(grace, self.control.timeout / 4), 0.001
        while time.monotonic() < deadline and not store.check([verdict]):
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return store.compare_set(verdict, "", "no") == b"yes"

    def all_have_come(self) -> bool:
        """Whether they have by now, in time or not."""
        return self.control.store.add(f"{self.key}/count", 0) == self.control.size
