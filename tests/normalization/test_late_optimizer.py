"""Whether a hidden parameter trains depends on the optimizers that the script hands over, and on no other."""

import warnings

import pytest
import torch

import shardwright as sw
from harness import ALL, on_ranks, refusal, sgd, train_alone
from zoo.plain import HiddenButTrained


class Forgot(HiddenButTrained):
    also_trained = list


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "shardwright")
        return function(*args, **kwargs)


@on_ranks(2, ALL, ["cpu"], accumulate=[1, 2])
def test_an_optimizer_that_is_prepared_after_its_model_trains_them(job, accumulate):
    model = job.build(HiddenButTrained)
    opt = sgd(model)
    model = quietly(job.prepare, model, accumulate=accumulate)
    if job.engine == "zero3":
        with refusal("model.layers[0].weight", "prepare(model, opt)"):
            job.prepare(opt)
        model, opt = job.start(HiddenButTrained, accumulate=accumulate)
    else:
        opt = job.prepare(opt)
    job.run(model, opt, accumulate=accumulate)
    job.assert_weights(model, train_alone(HiddenButTrained, job.size, accumulate=accumulate))


@on_ranks(2, ["ddp", "fsdp", "zero2"], ["cpu"])
def test_and_they_are_scaled_once_and_resume(job):
    def start():
        model = job.build(HiddenButTrained)
        opt = sgd(model)
        return quietly(job.prepare, model, precision="fp16", accumulate=2), job.prepare(opt)

    model, opt = start()
    while opt.steps < 2:
        job.run(model, opt, [opt.steps], accumulate=2, backward=sw.backward)
    sw.save(job.folder, model, opt)
    model, opt = start()
    sw.load(job.folder, model, opt)
    job.run(model, opt, [2], accumulate=2, backward=sw.backward)
    job.assert_weights(model, train_alone(HiddenButTrained, job.size, accumulate=2), 5e-3)


@on_ranks(2, ["single", "ddp", "fsdp", "zero3"], ["cpu"])
def test_an_optimizer_that_is_only_alive_or_finds_them_in_parameters_does_not(job):
    model = job.build(Forgot)
    abandoned = torch.optim.SGD(HiddenButTrained.also_trained(model))
    model = quietly(job.prepare, model)
    opt = job.prepare(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01))
    job.run(model, opt)
    alone = train_alone(Forgot, job.size)
    job.assert_weights(model, alone.state_dict())
    assert not any(param.requires_grad for param in abandoned.param_groups[0]["params"])


@on_ranks(1, ["single"], ["cpu"], then=["normalize", "prepare"])
def test_after_normalize_one_that_steps_unannounced_is_refused(job, then):
    model = job.build(HiddenButTrained)
    opt = sgd(model)
    quietly(sw.normalize, model, device="cpu")
    with refusal("model.layers[0].weight", "no gradient"):
        job.run(model, opt)
    opt.zero_grad()
    if then == "normalize":
        sw.normalize(opt, device="cpu")
    else:
        model, opt = job.prepare(model, opt)
    job.run(model, opt)
    job.assert_weights(model, train_alone(HiddenButTrained, 1))


def test_one_that_would_lack_an_fp32_master_is_refused():
    model = HiddenButTrained()
    model.layers[0].bfloat16()
    opt = sgd(model)
    quietly(sw.prepare, model, precision="bf16", device="cpu")
    with pytest.raises(sw.ShardwrightError, match=r"layers\[0\]\.weight(?s:.*)no fp32 master"):
        sw.prepare(opt, device="cpu")
    assert not model.layers[1].weight.requires_grad
