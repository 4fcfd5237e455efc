"""Conformance: the models that people write train as in one process, on every engine."""

import copy
import pickle

import pytest
import torch

import shardwright as sw
from harness import ALL, DISTRIBUTED, ENGINES, SHARDED_WEIGHTS, on_ranks, refusal, sgd, train_alone
from zoo import plain, real


@on_ranks(2, ALL, make=plain.HABITS)
def test_a_model_trains_as_in_one_process(job, make):
    job.assert_trains_as_alone(make)


@on_ranks(3, DISTRIBUTED, ["cpu"], make=[plain.Captioner, plain.OddShapes, plain.TiedAcrossBlocks, plain.NeverUsed])
def test_so_it_does_on_three_cpu_ranks(job, make):
    job.assert_trains_as_alone(make)


@on_ranks(1, DISTRIBUTED, ["cpu", "sim"])
def test_every_engine_also_runs_in_one_process(job):
    job.assert_trains_as_alone(plain.Captioner)


@on_ranks(2, ALL, make=real.ARCHITECTURES)
def test_a_real_architecture_needs_no_options(job, make):
    job.assert_trains_as_alone(make, lambda model: sgd(model, lr=0.01), loss=real.loss_of_any)


@on_ranks(2, ALL, ["cpu"], make=[real.mixtral, real.unet])
def test_so_do_those_whose_operators_are_not_simulated(job, make):
    job.assert_trains_as_alone(make, lambda model: sgd(model, lr=0.01), loss=real.loss_of_any)


@on_ranks(2, ALL, ["cpu", "sim"])
def test_fp32_adapters_train_on_a_bf16_base(job):
    model, opt = job.start(real.lora_on_bf16)
    job.run(model, opt)
    job.assert_weights(model, train_alone(real.lora_on_bf16, job.size, autocast=torch.bfloat16), 1e-3)
    assert {w.dtype for key, w in job.weights(model).items() if "lora_" in key} == {torch.float32}


@on_ranks(2, ALL)
def test_a_parameter_used_on_some_steps_and_ranks_is_right_with_find_unused(job):
    if job.engine == "zero3":
        with refusal("find_unused", "engine='fsdp'"):
            job.start(plain.Routed, find_unused=True)
    else:
        job.assert_trains_as_alone(plain.Routed, find_unused=True)


@on_ranks(2, DISTRIBUTED, fresh=True)
def test_without_find_unused_it_is_named(job):
    model, opt = job.start(plain.Routed, timeout=10)
    with refusal("experts", "find_unused=True"):
        job.run(model, opt)


def through_encode(model, batch):
    return model.encode(batch["x"]).square().mean()


@on_ranks(2, ALL)
def test_training_through_a_method_is_synchronized(job):
    model, _ = job.assert_trains_as_alone(plain.Net, loss=through_encode)
    assert (model.width, model.device, sw.device_of(model)) == (plain.WIDTH, job.device, job.device)
    assert isinstance(sw.unwrap(model), plain.Net)


@on_ranks(2, ALL)
def test_generation_of_different_lengths_does_not_hang(job):
    model, opt = job.start(real.llama)
    prompt, settings = torch.tensor([[5, 6, 7 + job.rank]]), {"max_new_tokens": 2 + 3 * job.rank, "do_sample": False}
    job.run(model, opt, range(1))
    expected = train_alone(real.llama, job.size, steps=1).eval().generate(prompt, **settings)
    assert model.eval().generate(prompt, **settings).tolist() == expected.tolist()
    job.run(model.train(), opt, range(1, 3))
    job.assert_weights(model, train_alone(real.llama, job.size))


def against_the_base(model, batch):
    with torch.no_grad(), model.disable_adapter():
        reference = model(**batch).loss
    return (model(**batch).loss - reference + 1).square()


@on_ranks(2, ALL)
def test_disable_adapter_works_in_the_very_first_forward(job):
    job.assert_trains_as_alone(real.lora, loss=against_the_base)


@on_ranks(2, SHARDED_WEIGHTS)
def test_a_sharded_model_is_never_copied(job):
    model, _ = job.start(real.llama)
    with refusal("sw.EMA"):
        copy.deepcopy(model)


@on_ranks(2, [engine for engine in ALL if engine not in SHARDED_WEIGHTS])
def test_an_unsharded_model_can_be_copied_and_evaluated_on_one_rank(job):
    model, opt = job.start(plain.Captioner)
    job.run(model, opt, range(1))
    if job.rank == 0:
        with torch.no_grad():
            losses = [
                each(**job.batch(model)) for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
            ]
        assert len({loss.item() for loss in losses}) == 1
    job.run(model, opt, range(1, 3))
    job.assert_weights(model, train_alone(plain.Captioner, job.size))


@on_ranks(2, SHARDED_WEIGHTS, fresh=True, training=[False, True])
def test_evaluating_a_sharded_model_on_one_rank_says_why_it_cannot(job, training):
    model, _ = job.start(plain.Net)
    sw.world(timeout=1)
    if job.rank == 0:
        with refusal("rank 1 did not arrive", "every rank must run the model"), torch.no_grad():
            model.train(training)(**job.batch(model))


@on_ranks(2, ALL)
def test_freezing_after_prepare_is_right(job):
    model, opt = job.start(plain.Net)
    alone = job.build_alone(plain.Net)
    alone_opt = sgd(alone)
    for step, trains in enumerate([True, False, False, True]):
        for each in (model, alone):
            each.blocks[0].requires_grad_(trains)
        job.run(model, opt, [step])
        job.run_alone(alone, alone_opt, [step])
    job.assert_weights(model, alone)


@on_ranks(2, DISTRIBUTED, fresh=True)
def test_unfreezing_what_was_frozen_at_prepare_is_refused(job):
    model, opt = job.start(plain.PartlyFrozen, lambda model: torch.optim.SGD(model.parameters(), 0.1))
    model.blocks[0].requires_grad_(True)
    with refusal("blocks.0", "unfrozen"):
        job.run(model, opt)


@on_ranks(2, ALL)
def test_an_old_state_dict_loads_into_the_prepared_model(job):
    model, _ = job.start(plain.Captioner)
    old = train_alone(plain.Captioner, 1).state_dict()
    model.load_state_dict(old)
    job.assert_weights(model, old, 0)


def quantized(bits):
    import bitsandbytes as bnb

    model = plain.Wide()
    layer = (
        bnb.nn.Linear4bit(64, 64, quant_type="nf4")
        if bits == 4
        else bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
    )
    model.stem = layer.requires_grad_(False)
    model.blocks[0].up.weight.requires_grad_(False)
    return model


@on_ranks(2, ["ddp"], ["cpu"], bits=[4, 8])
def test_quantized_layers_are_never_cast_and_adapters_around_them_train(job, bits):
    pytest.importorskip("bitsandbytes")

    def make():
        return quantized(bits).to("cpu")

    model, opt = job.prepare(alone := job.build_alone(make), sgd(alone), precision="fp32")
    job.run(model, opt)
    assert model.stem.weight.dtype in (torch.uint8, torch.int8)
    job.assert_weights(model, train_alone(make, job.size), 1e-4)
    with refusal("model.stem.weight is quantized", "engine='ddp'"):
        job.prepare(job.build_alone(make), **ENGINES["fsdp" if bits == 8 else "zero3"])


def qlora():
    import bitsandbytes as bnb
    import peft

    base = real.llama(hidden_size=64)
    for layer in base.model.layers:
        layer.self_attn.q_proj = bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4")
    base.is_loaded_in_4bit = True
    return peft.get_peft_model(base.to("cpu"), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


@on_ranks(2, ["ddp"], ["cpu"])
def test_qlora_trains_and_its_adapter_is_saved(job):
    pytest.importorskip("bitsandbytes")
    model, opt = job.prepare(model := job.build_alone(qlora), sgd(model))
    job.run(model, opt, range(1))
    sw.save(job.folder, model, opt)
    model, opt = job.prepare(model := job.build_alone(qlora), sgd(model))
    sw.load(job.folder, model, opt)
    job.run(model, opt, range(1, 3))
    job.assert_weights(model, train_alone(qlora, job.size))
