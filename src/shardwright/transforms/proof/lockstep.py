"""Runs code that has collectives so that no rank waits for one that has failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardwright._compat.dispatch import Operator
from shardwright.distributed.control import ControlChannel, digest

PLACE = "prepare()"


class Parted(Exception):
    """Another rank will not come to this collective."""


class Lockstep:
    """The ranks meet on the control channel before each collective and at the end. All stop where they differ."""

    def __init__(self, control: ControlChannel) -> None:
        self.control, self.has_parted = control, False

    def before(self, operator: Operator) -> None:
        if "c10d" in operator.namespace and not any(word in str(operator) for word in ("wait", "wrap")):
            self._meet(str(operator))
            if self.has_parted:
                raise Parted(f"only some of the ranks came to {operator}")

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._meet("a failure")
            raise
        self._meet("the end")

    def _meet(self, where: Any) -> None:
        if not self.has_parted:
            low, high = self.control.barrier(PLACE, digest(where))
            self.has_parted = low != high
