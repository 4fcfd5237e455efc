"""Canaries for what we rely on in fairscale."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import on_ranks


def start(job):
    from shardwright._compat import fairscale

    job.prepare(nn.Linear(1, 1))  # starts the process group
    params = [nn.Parameter(torch.full((2,), float(job.rank + 1))) for _ in range(4)]
    return fairscale, params, fairscale.Sharder(params, dist.group.WORLD)


def test_the_check_passes():
    pytest.importorskip("fairscale")
    from shardwright._compat import fairscale

    fairscale.check()


@on_ranks(2, ["fairscale2"], ["cpu"])
def test_a_broadcast_gives_all_ranks_the_owners_values(job):
    _, params, sharder = start(job)
    owners = [sharder.owner_of(param) for param in params]
    assert sorted(owners) == [0, 0, 1, 1]
    sharder.broadcast()
    assert [param.tolist() for param in params] == [[owner + 1] * 2 for owner in owners]


@on_ranks(2, ["fairscale2"], ["cpu"], as_they_come=[True, False])
def test_owners_get_the_mean_as_gradients_come_or_only_when_asked(job, as_they_come):
    fairscale, params, sharder = start(job)
    reducer = fairscale.Reducer(params, [sharder], dist.group.WORLD, as_they_come)
    for _ in range(2):
        for param in params:
            param.grad = None
        reducer.begin()
        (sum(param.sum() for param in params) * (2 + 2 * job.rank)).backward()
        if not as_they_come:
            assert [param.grad.tolist() for param in params] == [[2 + 2 * job.rank] * 2] * 4
            leaf = torch.zeros((), requires_grad=True)
            leaf.register_hook(lambda _: reducer.finish())
            leaf.backward()
        found = [None if param.grad is None else param.grad.tolist() for param in params]
        assert found == [[3, 3] if sharder.owner_of(param) == job.rank else None for param in params]
