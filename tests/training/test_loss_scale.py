"""fp16's loss scale belongs to the optimizers that a loss feeds, and to nothing else in the process."""

import torch

import shardwright as sw
from harness import on_ranks, sgd
from zoo.plain import Net


def overflow(job, model, opt, times):
    for _ in range(times):
        sw.backward(model(**job.batch(model)) * torch.inf)
        opt.step()
        opt.zero_grad()
        assert not opt.stepped


def scale_of_next_loss(job, model, opt):
    loss, seen = model(**job.batch(model)), []
    loss.register_hook(lambda gradient: seen.append(gradient.item()))
    sw.backward(loss)
    opt.zero_grad()
    return seen[0]


@on_ranks(2, ["single", "ddp"], ["cpu"])
def test_another_runs_overflows_leave_the_scale_alone(job):
    other = job.start(Net, precision="fp16")
    overflow(job, *other, times=3)
    assert scale_of_next_loss(job, *job.start(Net, precision="fp16")) == 2.0**16
    assert scale_of_next_loss(job, *job.start(Net)) == 1
    assert scale_of_next_loss(job, *other) == 2.0**13


@on_ranks(2, ["single", "fsdp"], ["cpu"])
def test_a_models_next_optimizer_goes_on_with_its_scale(job):
    model, opt = job.start(Net, precision="fp16")
    overflow(job, model, opt, times=2)
    assert scale_of_next_loss(job, model, job.prepare(sgd(model))) == 2.0**14


@on_ranks(2, ["ddp", "zero2"], ["cpu"])
def test_one_loss_for_two_models_takes_the_lower_scale_and_trains_both(job):
    pairs = [job.start(Net, precision="fp16") for _ in range(2)]
    overflow(job, *pairs[1], times=8)
    for step in range(3):
        sw.backward(sum(model(**job.batch(model, step)) for model, _ in pairs))
        for _, opt in pairs:
            opt.step()
            opt.zero_grad()
    alone = job.build_alone(Net)
    job.run_alone(alone, sgd(alone))
    for model, opt in pairs:
        job.assert_weights(model, alone, 5e-3)
        assert scale_of_next_loss(job, model, opt) == 2.0**8
