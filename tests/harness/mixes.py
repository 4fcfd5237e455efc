"""Gives FSDP's groups different values of `reshard`, as a plan does where only some blocks have room."""

import itertools
from contextlib import contextmanager
from unittest import mock


@contextmanager
def resharding(values):
    """Inside the block, the root and then each block take the next of these values. None leaves the plan alone."""
    if values is None:
        yield
        return
    from shardwright.engines.fsdp import Fsdp

    wrap = Fsdp.wrap

    def with_values(engine, model, staged):
        model.reshard = dict(zip(model.reshard, itertools.cycle(values)))
        wrap(engine, model, staged)

    with mock.patch.object(Fsdp, "wrap", with_values):
        yield
