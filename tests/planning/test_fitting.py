"""What is chosen by the peak fits the device and keeps the numbers, and what cannot fit is refused with a fix."""

import gc
import logging
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import shardwright as sw
from harness import ALL, adamw, on_ranks, refusal, sgd, train_alone
from zoo import sized, trainers
from zoo.sized import Stack

SMALL = {"SIMGPU_MEMORY_MB": 20}
MIB = 2**20


@contextmanager
def room_of(job, mebibytes):
    """Fills the rest of the device, as another model would."""
    gc.collect()
    ballast = torch.empty(
        torch.accelerator.get_memory_info()[0] - int(mebibytes * MIB), dtype=torch.uint8, device=job.device
    )
    yield
    del ballast


@contextmanager
def log():
    with mock.patch.object(logging.getLogger("shardwright"), "info") as info:
        lines = []
        yield lines
    lines += [call.args[-1] for call in info.call_args_list]


def plan_of(job, make=Stack, **options):
    model = job.build(make)
    return sw.explain(model, sgd(model), example=job.batch(model), **{**job.options, **options}).to_dict()


@on_ranks(2, ALL, env=SMALL)
def test_the_fewest_blocks_are_recomputed_and_the_step_then_fits(job):
    example = job.batch(Stack())
    with room_of(job, 19):
        assert plan_of(job, activation_checkpointing="auto")["recomputed"] == []
    with room_of(job, 10), log() as lines:
        plan = plan_of(job, activation_checkpointing="auto", reshard="auto")
        count = len(plan["recomputed"])
        assert plan["recomputed"] == [f"blocks.{index}" for index in range(count)] and 0 < count < 8
        kept_by_one = 2 * 512 * 256 * 4  # the two wide activations
        assert 1.1 * plan["memory"]["peak"] <= 10 * MIB < 1.1 * (plan["memory"]["peak"] + kept_by_one)
        job.assert_trains_as_alone(Stack, example=example, activation_checkpointing="auto")
    assert job.rank or f"recomputed  {count} of 8 blocks" in lines[-1]


@on_ranks(2, ["ddp", "fsdp"], env=SMALL)
def test_some_layers_of_a_transformers_model_are_recomputed(job):
    def make():
        model, batch = sized.llama()
        model.batch = lambda _: batch
        return model

    with room_of(job, 8):
        count = len(plan_of(job, make, activation_checkpointing="auto")["recomputed"])
        model, opt = job.start(make, example=job.batch(make()), activation_checkpointing="auto")
        runs = []
        for layer in sw.unwrap(model).model.layers:
            layer.mlp.gate_proj.register_forward_pre_hook(lambda *_: runs.append(1))
        job.run(model, opt)
    assert 0 < count < 4 and len(runs) == 3 * (4 + count)
    job.assert_weights(model, train_alone(make, job.size))


@on_ranks(2, env=SMALL)
def test_the_engine_goes_by_the_peak(job):
    def engine(rows):
        model = Stack(96)  # 9 MiB with AdamW, which is under half of the device
        return sw.explain(model, adamw(model), example=torch.zeros(rows, 96)).to_dict()["engine"]

    gc.collect()
    assert (engine(8), engine(400)) == ("ddp", "fsdp")
    model = Stack(96)
    model, opt = sw.prepare(model, adamw(model), example=torch.zeros(400, 96))
    for _ in range(2):
        model(torch.zeros(400, 96)).backward()
        opt.step()
        opt.zero_grad()
    assert isinstance(model, torch.distributed.fsdp.FSDPModule)


@on_ranks(2, ["fsdp"], env=SMALL)
def test_as_many_blocks_stay_gathered_as_fit(job):
    def sent(mebibytes):
        with room_of(job, mebibytes):
            kept = list(plan_of(job, accumulate=4)["reshard"].values()).count("step")
            model, opt = job.start(Stack, example=job.batch(Stack()), accumulate=4, audit=False)
            with job.counting() as counts:
                job.run(model, opt, [0], accumulate=4)
        job.assert_weights(model, train_alone(Stack, job.size, steps=1, accumulate=4))
        return kept, counts["collective_bytes"]

    (none, most), (some, between), (every, least) = sent(12.2), sent(13.3), sent(19)
    assert none == 0 < some < every == 9 and least < between < most
    assert least <= 0.2 * most


@on_ranks(2, ["fsdp"], env=SMALL)
def test_all_ranks_follow_the_largest_example(job):
    with room_of(job, 10):
        example = torch.zeros(512 if job.rank else 8, 64)
        job.assert_trains_as_alone(Stack, example=example, activation_checkpointing="auto")
    with refusal("passed different objects", "an example"):
        job.start(Stack, example=example if job.rank else None)


def large_vocabulary():
    model, batch = sized.llama(vocab_size=4000, hidden_size=16, intermediate_size=16)
    model.batch = lambda _: batch
    return model


def wide():
    model = Stack(128)
    model.batch = lambda generator: {"x": torch.randn(1, 128, generator=generator)}
    return model


ADVICE = {
    "recompute": (Stack, 9, {}, "activation_checkpointing='auto'", {"activation_checkpointing": "auto"}),
    "chunk": (large_vocabulary, 10, {}, "chunked_loss=True", {"chunked_loss": True}),
    "shard": (wide, 17, {}, "engine='fsdp'", {"engine": "fsdp"}),
    "offload": (wide, 8, {"engine": "fsdp"}, "offload='optimizer'", {"offload": "optimizer"}),
}


@on_ranks(2, env=SMALL, case=list(ADVICE))
def test_a_step_that_will_not_fit_is_refused_and_the_advice_works(job, case):
    make, mebibytes, options, words, change = ADVICE[case]
    with room_of(job, mebibytes):
        model = job.build(make)
        with job.counting() as counts, refusal("does not fit", "are in use", f"It would fit with {words}."):
            job.prepare(model, adamw(model), example=job.batch(model), **options)
        assert counts["bytes_in"] < 1000
        job.assert_untouched(model, make)
        job.run(*job.prepare(model, adamw(model), example=job.batch(model), **{**options, **change}))


@on_ranks(1, ["single"], env=SMALL)
def test_a_smaller_micro_batch_is_advised_where_recomputing_is_not_enough(job):
    options, x = {"activation_checkpointing": True}, torch.zeros(2048, 64)
    with room_of(job, 7):
        with pytest.raises(sw.ShardwrightError) as refused:
            job.start(Stack, example=x, **options)
        size, count = map(
            int, re.search(r"with micro-batches of (\d+) \(accumulate=(\d+)\)", str(refused.value)).groups()
        )
        model, opt = job.start(Stack, example=x[:size], accumulate=count, **options)
        for part in x.split(size):
            model(part).backward()
            opt.step()
            opt.zero_grad()
    assert size * count == len(x) and size >= 256 and opt.steps == 1


@on_ranks(2, ["fsdp"], env=SMALL)
def test_a_trainer_takes_an_example(job):
    transformers = pytest.importorskip("transformers")
    model, batch = sized.llama()
    samples = [{name: value[index % 4] for name, value in batch.items()} for index in range(16)]
    args = trainers.arguments(job.folder, 1, max_steps=2)
    kind = sw.trainer(transformers.Trainer, batch, activation_checkpointing="auto", **job.options)
    with room_of(job, 6), log() as lines:
        assert kind(model, args, train_dataset=samples).train().global_step == 2
    assert job.rank or re.search("recomputed  [1-3] of 4 blocks", "".join(lines)), lines


def test_what_cannot_be_traced_or_chosen_is_refused_by_name():
    x = torch.zeros(2, 64)
    with refusal("activation_checkpointing='auto'", "example="):
        sw.explain(Stack(), activation_checkpointing="auto")
    with refusal("is for one model", "in a call of their own"):
        sw.explain(Stack(), Stack(), example=x)
    with refusal("a list without tensors"):
        sw.explain(Stack(), example=["some text"])
    with refusal("a step on example= failed", "unexpected keyword argument 'y'"):
        sw.explain(Stack(), example={"y": x})
    with refusal("a step on example= failed", "model.blocks.0.0 raised", "sized.py, line"):
        sw.explain(Stack(), example=x[:, :5])


@on_ranks(1, ["single"], env=SMALL)
def test_a_step_that_barely_fits_gets_a_warning_with_the_advice(job):
    peak = plan_of(job)["memory"]["peak"]
    with room_of(job, 1.05 * peak / MIB), pytest.warns(UserWarning, match="little room.*checkpointing='auto'"):
        job.start(Stack, example=job.batch(Stack()))


@on_ranks(2, ["fsdp"], env=SMALL)
def test_a_trainer_with_its_own_loss_spends_no_room_and_is_advised_in_its_own_words(job):
    transformers = pytest.importorskip("transformers")

    class Own(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    def train(rows, **options):
        model, args = sized.llama()[0], trainers.arguments(job.folder, 1, max_steps=1, gradient_accumulation_steps=2)
        kind = sw.trainer(Own, sized.tokens(rows, 8), **job.options, **options)
        kind(model, args, train_dataset=trainers.texts(16)).train()

    with log() as lines:
        train(4)
    assert job.rank or ("no block stays gathered" in lines[-1] and "Own has its own compute_loss" in lines[-1])
    with refusal("per_device_train_batch_size=", "(gradient_accumulation_steps="):
        train(1024, activation_checkpointing=True, chunked_loss=True)
