"""An optional barrier: it tells whether all ranks reach a point of the script that some may skip."""

import time

from shardwright.distributed.control import ControlChannel


class Rendezvous:
    """Counts arrivals in the job's store. It runs no collective, so a rank that stays away makes no other hang.

    Ranks count as at the same point if they give the same `name` and have passed equally many barriers. A name must
    not be used twice between two barriers.
    """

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
        """Whether every rank has called `all_arrive` by now, in time or not."""
        return self.control.store.add(f"{self.key}/count", 0) == self.control.size
