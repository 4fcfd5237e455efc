"""Conformance: what scripts do with a model after it is prepared."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import ALL, DISTRIBUTED, SHARDED_WEIGHTS, adamw, assert_close, on_ranks, refusal, sgd, train_alone
from zoo import plain, real
from zoo.plain import Net


def with_gradient_penalty(model, batch):
    x = batch["x"].to(sw.device_of(model)).requires_grad_()
    loss = model(x, batch["y"])
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + gradient.square().sum()


def right_unless(refused, *phrases):
    return refusal(*phrases) if refused else nullcontext()


@on_ranks(2, ALL, ["cpu"], fresh=True)
def test_a_gradient_penalty(job):
    with right_unless(job.shards_weights, "create_graph=True", "engine='ddp'"):
        job.assert_trains_as_alone(Net, loss=with_gradient_penalty)


@on_ranks(2, [engine for engine in ALL if engine not in SHARDED_WEIGHTS])
def test_a_loss_that_reads_the_weights(job):
    def decayed(model, batch):
        return model(**batch) + 0.1 * sum(weight.square().sum() for weight in model.parameters())

    job.assert_trains_as_alone(Net, loss=decayed)


@on_ranks(2, ALL)
def test_calling_submodules_from_the_loop(job):
    def by_parts(model, batch):
        x = batch["x"].to(sw.device_of(model))
        return model.head(model.blocks[1](model.blocks[0](model.stem(x)))).square().mean() / 4

    job.assert_trains_as_alone(Net, loss=by_parts)


@on_ranks(2, ALL, reentrant=[False, True])
def test_transformers_own_checkpointing_turned_on_after_prepare(job, reentrant):
    model, opt = job.start(real.llama)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    job.run(model.train(), opt)
    job.assert_weights(model, train_alone(real.llama, job.size))


@on_ranks(2, ALL)
def test_evaluation_in_inference_mode_before_and_between_steps(job):
    model, opt = job.start(real.llama, accumulate=2)
    for step in range(3):
        for index in range(2):
            with torch.inference_mode():
                model.eval()(**job.batch(model))
            model.train()(**job.batch(model, step, index)).loss.backward()
            opt.step()
            opt.zero_grad()
    job.assert_weights(model, train_alone(real.llama, job.size, accumulate=2))


@on_ranks(2, ALL)
def test_a_forward_without_a_backward_and_a_skipped_step(job):
    model, opt = job.start(Net)
    model(**job.batch(model, 7))
    model(**job.batch(model, 8)).backward()
    opt.zero_grad()
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size))


@on_ranks(2, ALL, fresh=True)
def test_two_backward_passes_through_one_graph(job):
    def twice(loss):
        (loss / 2).backward(retain_graph=True)
        (loss / 2).backward()

    model, opt = job.start(Net)
    with right_unless(job.engine == "zero3", "a second through the same graph"):
        job.run(model, opt, backward=twice)
        job.assert_weights(model, train_alone(Net, job.size))


@on_ranks(2, ALL)
def test_adapters_on_an_fp16_base_train_under_a_loss_scale(job):
    def make():
        return real.lora_of(real.llama().half())

    model, opt = job.start(make, precision="fp16")
    while opt.steps < 3:
        job.run(model, opt, [opt.steps], backward=sw.backward)
    expected = train_alone(lambda: make().float(), job.size).state_dict()
    assert_close({key: value.float() for key, value in job.weights(model).items()}, expected, 1e-3)


@on_ranks(2, ["ddp", "fsdp", "zero3"], one_rank=True)
def test_adapters_on_a_meta_base(job):
    base = job.build_alone(real.llama)
    with sw.world(job.device_type).main_first():
        base.save_pretrained(job.folder) if job.rank == 0 else None
    with torch.device("meta"):
        model = real.lora_of(real.llama(), init_lora_weights=True)
    model, opt = job.prepare(model, sgd(model), weights=job.folder)
    torch.testing.assert_close(model(**job.batch(base)).loss.cpu(), base(**job.batch(base)).loss)
    job.run(model, opt)
    assert any(value.any() for key, value in job.weights(model).items() if "lora_B" in key)


@on_ranks(2, ALL)
def test_models_without_weights_or_without_a_forward(job):
    assert job.prepare(nn.ReLU())(torch.ones(1)).device == job.device
    towers, alone = (each(lambda: nn.ModuleDict({"a": Net(), "b": Net()})) for each in (job.build, job.build_alone))
    for model in (towers, alone):
        model.batch = model["a"].batch

    def loss(model, batch):
        batch = {name: value.to(sw.device_of(model)) for name, value in batch.items()}
        return model["a"](**batch) + model["b"](**batch)

    towers, opt = job.prepare(towers, sgd(towers))
    job.run(towers, opt, loss=loss)
    job.assert_weights(towers, job.run_alone(alone, sgd(alone), loss=loss))


@on_ranks(2, ALL, ["cpu", "cuda"])
def test_channels_last_weights_train_and_resume(job):
    def make():
        return plain.ConvNet().to(memory_format=torch.channels_last)

    job.assert_resumes_as_alone(make, adamw)


@on_ranks(2, ALL, ["cpu", "cuda"], settings=[{"fused": True}, {"foreach": True}, {"amsgrad": True}])
def test_the_optimizers_own_implementations(job, settings):
    job.assert_trains_as_alone(plain.OddShapes, lambda m: torch.optim.AdamW(m.parameters(), 0.01, eps=1e-3, **settings))


@pytest.mark.sampled(1)
@on_ranks(2, ["single", "ddp", "fsdp"], ["cpu"], timeout=300)
def test_torch_compile_around_the_prepared_model(job):
    model, opt = job.start(Net)
    compiled = torch.compile(model, backend="aot_eager")
    job.run(compiled, opt)
    job.assert_weights(compiled, train_alone(Net, job.size))


@pytest.mark.sampled(1)
@on_ranks(2, ["single", "ddp", "fsdp"], ["cpu"], timeout=300)
def test_the_prepared_model_compiles_in_place(job):
    model, opt = job.start(Net)
    model.compile(backend="aot_eager")
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size))


@on_ranks(2, DISTRIBUTED, one_rank=True, through_data=[False, True])
def test_clamping_weights_by_hand_is_right_or_refused(job, through_data):
    def clamp(model):
        with torch.no_grad():
            for weight in model.parameters():
                (weight.data if through_data else weight).clamp_(-0.2, 0.2)

    (model, opt), alone = job.start(Net), job.build_alone(Net)
    alone_opt = sgd(alone)
    with right_unless(job.engine == "zero3", "a parameter is empty", "engine='fsdp'"):
        for step in range(2):
            job.run(model, opt, [step]), clamp(model)
            job.run_alone(alone, alone_opt, [step]), clamp(alone)
        job.assert_weights(model, alone)


class ReturnsAView(Net):
    def forward(self, x, y):
        return self.head(self.encode(x)).view(2, 2)


@on_ranks(2, ALL)
def test_an_output_that_is_edited_in_place(job):
    job.assert_trains_as_alone(ReturnsAView, loss=lambda model, batch: model(**batch).div_(3).square().mean())
