"""Canaries for what we rely on in DeepSpeed's ZeRO 1 and 2."""

import torch
from torch import nn

from harness import on_ranks
from shardwright._compat.deepspeed import starting
from shardwright._compat.zero12 import FlatBuffer
from shardwright.engines.boundary import engine_of
from shardwright.engines.deepspeed.common import config_for


def start(job, as_they_come=False):
    """Parameters of 3, 2 and 3 elements, so that the second lies in both ranks' partitions."""
    engine = engine_of(job.prepare(nn.Linear(1, 1)))
    params = [nn.Parameter(torch.full((size,), float(job.rank))) for size in (3, 2, 3)]
    with starting(job.device):
        return params, FlatBuffer(params, config_for(engine, engine.params), as_they_come)


@on_ranks(2, ["zero1", "zero2"], ["cpu"])
def test_nothing_is_broadcast_and_an_edit_to_a_partition_is_gathered(job):
    params, buffer = start(job)
    assert (buffer.partition_numel, [buffer.offset_of(param) for param in params]) == (4, [0, 3, 5])
    assert torch.cat(params).tolist() == [job.rank] * 8
    for param in params:
        param.detach().add_(10)
    buffer.all_gather()  # master weights would undo the edit
    assert torch.cat(params).tolist() == [10] * 4 + [11] * 4


@on_ranks(2, ["zero1", "zero2"], ["cpu"])
def test_gradients_are_left_alone_until_they_are_reduced(job):
    assert_each_pass_gives_its_own_mean(job, as_they_come=False)


@on_ranks(2, ["zero2"], ["cpu"])
def test_gradients_are_reduced_as_they_come(job):
    assert_each_pass_gives_its_own_mean(job, as_they_come=True)


def assert_each_pass_gives_its_own_mean(job, as_they_come):
    params, buffer = start(job, as_they_come)
    for scale in (1, 10):
        (sum(param.sum() for param in params) * scale * (2 + 2 * job.rank)).backward()
        if not as_they_come:
            assert not any(bucket.params for bucket in buffer._zero.ipg_buckets.values())
            assert torch.cat([param.grad for param in params]).tolist() == [scale * (2 + 2 * job.rank)] * 8
        first, second, third = buffer.reduce()
        own, other = (third, first) if job.rank else (first, third)
        assert other is None and [*own.tolist(), second[job.rank].item()] == [3 * scale] * 4
        assert all(param.grad is None for param in params)
