"""Loops in which the host never waits for the device, so that only the engines' own waits order their streams."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import shardwright as sw
from harness import ALL, SHARDED_WEIGHTS, assert_close, on_ranks, sgd, train_alone
from zoo.plain import Net


def batches_on_device(job, steps=3):
    return [{name: value.to(job.device) for name, value in job.batch(Net(), step).items()} for step in range(steps)]


def train_and_evaluate(job, **options):
    """Evaluates wherever a script may, and reads the results only at the end."""

    def loop(model, opt, batches, backward, averaged):
        losses = []
        for batch in batches:
            backward(batch)
            with torch.no_grad():
                losses.append(model(**batches[0]))
            opt.step()
            opt.zero_grad()
            with torch.no_grad():
                losses.append(model(**batches[0]))
                losses.append(averaged(batches[0]))
        return losses

    model, opt = job.start(Net, audit=False, **options)
    ema = sw.EMA(model, 0.5)

    def with_ema(batch):
        ema.update()
        with ema.applied():
            return model(**batch)

    found = loop(model, opt, batches_on_device(job), lambda batch: model(**batch).backward(), with_ema)

    alone = job.build_alone(Net)
    average, steps = copy.deepcopy(alone), iter(range(3))

    def backward_alone(_):
        job.run_alone(alone, torch.optim.SGD(alone.parameters(), 0.0), [next(steps)])

    def with_average(batch):
        for mean, param in zip(average.parameters(), alone.parameters(), strict=True):
            mean.lerp_(param, 0.5)
        return average(**batch)

    expected = loop(alone, sgd(alone), [job.batch(alone, step) for step in range(3)], backward_alone, with_average)
    assert_close(dict(enumerate(found)), dict(enumerate(expected)))


@on_ranks(2, ALL)
def test_weights_are_read_only_after_they_were_written(job):
    train_and_evaluate(job)


@on_ranks(2, SHARDED_WEIGHTS, offload=["optimizer", "all"], one_rank=True)
def test_the_host_writes_offloaded_weights_only_after_they_were_sent(job, offload):
    train_and_evaluate(job, offload=offload)


@on_ranks(2, ALL)
def test_the_loop_may_run_on_a_stream_of_its_own(job):
    model, opt = job.start(Net, audit=False)
    batches, stream = batches_on_device(job), torch.Stream(job.device)
    stream.wait_stream(torch.accelerator.current_stream())
    with stream:
        for batch in batches:
            model(**batch).backward()
            opt.step()
            opt.zero_grad()
    stream.synchronize()
    job.assert_weights(model, train_alone(Net, job.size))


@on_ranks(2, ["single", "ddp"])
def test_the_script_may_refill_a_pinned_buffer_that_it_gave_the_model(job):
    model, opt = job.start(Net, audit=False)
    staging = {name: value.pin_memory() for name, value in job.batch(model).items()}
    for step in range(3):
        for name, value in job.batch(model, step).items():
            staging[name].copy_(value)
        model(**staging).backward()
        opt.step()
        opt.zero_grad()
    job.assert_weights(model, train_alone(Net, job.size))


@on_ranks(2, ["single"], pin_memory=[False, True])
def test_so_may_a_collator(job, pin_memory):
    staging = torch.empty(2).pin_memory()
    loader = DataLoader(torch.arange(6.0), 2, collate_fn=partial(torch.stack, out=staging), pin_memory=pin_memory)
    assert torch.cat(list(job.prepare(loader))).tolist() == [0, 1, 2, 3, 4, 5]


class Counts(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(12.0))


@on_ranks(2)
def test_so_may_one_of_a_stream_that_workers_read_and_each_rank_collates(job):
    staging = torch.empty(2).pin_memory()
    loader = DataLoader(Counts(), 2, collate_fn=partial(torch.stack, out=staging), num_workers=1, pin_memory=True)
    mine = torch.cat(list(job.prepare(loader))).tolist()
    assert sorted(sw.gather(mine)) == list(range(12))


@on_ranks(2, ["zero3"], fresh=True)
def test_the_simulator_catches_a_zero3_step_that_the_gathers_do_not_wait_for(job):
    if job.device_type != "sim" or job.size == 1:
        pytest.skip("only simulated devices report races")
    import simgpu
    from shardwright.engines.deepspeed.zero3 import Zero3

    Zero3.order_gathers = lambda engine: None
    with pytest.raises(RuntimeError):
        job.run(*job.start(Net, audit=False))
    assert "reads memory that aten::add on the default stream" in simgpu.take_races()[0]
