"""Compares steps that are set up and warm. `steps` has a function without arguments for each contender."""

from contextlib import nullcontext
from functools import partial

import shardwright as sw
from benchmarks.contenders import without_our_hooks
from benchmarks.timing import in_turns, seconds

OURS = "shardwright"
WARM_UP = 5  # steps, so that the next is not audited


def timed(steps, rounds):
    def once(name):
        with nullcontext() if name == OURS else without_our_hooks():
            return seconds(steps[name], sw.world().barrier)[0]

    return in_turns({name: partial(once, name) for name in steps}, int(rounds))


def counted(steps, what):
    """What one step adds to a counter of the simulated device, which is exact."""
    import simgpu

    found = {}
    for name, one in steps.items():
        before = getattr(simgpu.books(sw.world().device), what)
        one()
        found[name] = getattr(simgpu.books(sw.world().device), what) - before
    return found
