"""Canaries for what we rely on in DDP's reducer."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from harness import on_ranks
from shardwright._compat import ddp


def start(job, sizes):
    job.prepare(nn.Linear(1, 1))  # starts the process group
    params = [nn.Parameter(torch.full((size,), float(job.rank))) for size in sizes]
    wrapper = ddp.Wrapper(params, job.device, dist.group.WORLD)
    return params, wrapper, ddp.Reducer(wrapper)


def in_a_backward_pass(work):
    leaf = torch.zeros((), requires_grad=True)
    leaf.register_hook(lambda _: work())
    leaf.backward()


def test_the_check_passes():
    ddp.check()


@on_ranks(2, devices=["cpu"])
def test_nothing_is_broadcast_and_autograd_alone_reduces_nothing(job):
    (param,), _, reducer = start(job, [2])
    reducer.begin()
    (param.sum() * (job.rank + 1)).backward()
    assert param.tolist() == [job.rank] * 2 and param.grad.tolist() == [job.rank + 1] * 2


@on_ranks(2, devices=["cpu"])
def test_marked_gradients_become_the_mean_and_a_missing_one_counts_as_zeros(job):
    params, _, reducer = start(job, [1, 1])

    def mark():
        reducer.begin()
        for position in (1, 0) if job.rank else (0, 1):
            reducer.mark_ready(position)

    for _ in range(2):  # the second time, the bucket holds the first's values
        params[0].grad = torch.tensor([2.0 + 2 * job.rank])
        params[1].grad = torch.tensor([8.0]) if job.rank else None
        in_a_backward_pass(mark)
        assert [param.grad.item() for param in params] == [3, 4]


@on_ranks(2, devices=["cpu"])
def test_the_buckets_are_those_that_are_sent_each_when_its_last_gradient_is_marked(job):
    params, wrapper, reducer = start(job, [*[1] * 300, 2**18, 2**22, 2**22, 1])
    position_of, sent = {param.data_ptr(): position for position, param in enumerate(params)}, []

    def record(group, bucket):
        sent.append([position_of[param.data_ptr()] for param in bucket.parameters()])
        return allreduce_hook(group, bucket)

    def mark():
        reducer.begin()
        for position in range(len(params)):
            reducer.mark_ready(position)
            assert sent == [bucket for bucket in reducer.buckets if max(bucket) <= position]

    wrapper.register_comm_hook(dist.group.WORLD, record)
    in_a_backward_pass(mark)
    assert [len(bucket) for bucket in sent] == [301, 2, 1]


@on_ranks(2, devices=["cpu"])
def test_the_constructor_builds_no_bucket_of_very_many_tensors(job):
    job.prepare(nn.Linear(1, 1))
    wrapper = ddp.Wrapper([nn.Parameter(torch.zeros(1)) for _ in range(600)], job.device, dist.group.WORLD)
    assert sorted(len(bucket.parameters()) for bucket in wrapper.reducer._get_zeros_like_grad_buckets()) == [
        88,
        256,
        256,
    ]


@on_ranks(2, devices=["cpu"])
def test_a_cast_of_the_wrapper_is_left_to_its_module(job):
    _, wrapper, _ = start(job, [1])

    def refuse(*_):
        raise LookupError

    vars(wrapper)["module"] = module = nn.Module()
    module._apply = refuse
    with pytest.raises(LookupError):
        wrapper.half()
