"""Holds ranks to one order, where each visit starts a collective that does not say what it is for."""

from collections.abc import Callable

from shardwright.runtime.peers import Peers

_PATIENCE = 20.0  # seconds; in a steady loop, collectives keep the ranks close together
_HINT = (
    "Some ranks use a module or parameter that others skip. Pass find_unused=True; with FSDP, also leave modules "
    "that may be skipped out of blocks=."
)


class Lockstep:
    """The ranks meet at each turn that they take for the first time, so a steady step exchanges nothing."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.known: set[tuple[int | None, int]] = set()
        self.last: int | None = None
        self.repeating = False  # a known turn was taken, so the slow first pass is over

    def restart(self) -> None:
        self.last = None

    def visit(self, token: int, describe: Callable[[], str]) -> None:
        turn, self.last = (self.last, token), token
        if turn in self.known:
            self.repeating = True
        else:
            self.peers.meet(describe(), hint=_HINT, patience=_PATIENCE if self.repeating else 0)
            self.known.add(turn)
