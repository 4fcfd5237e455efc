"""`prepare` refuses a block that a split sequence would change, by its path, and no other."""

from functools import partial
from types import MethodType

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import on_ranks, refusal, sgd, train_alone
from zoo import mixing
from zoo.mixing import Language
from zoo.real import SMALL, TEXT, _build

SPLIT = {"context_parallel": 2}
DEEP = {**TEXT, "num_hidden_layers": 4, "num_key_value_heads": 2}
TRAPS = {
    mixing.Convolution: "model.blocks.2.mixer (Convolution)",
    mixing.Recurrence: "model.blocks.2.mixer.cell (GRU)",
    mixing.Softmax: "model.blocks.2.mixer (Softmax)",
    mixing.OwnPositions: "model.blocks.2.mixer (OwnPositions)",
    mixing.Pooling: "model.blocks.2.mixer (Pooling)",
    mixing.Statistics: "model.blocks.2.mixer (Statistics)",
    mixing.Gated: "model.blocks.2",
    mixing.InBackward: "the gradient of model.blocks.2.mixer",
    mixing.CapacityFactor: "model.blocks.2.mixer (CapacityFactor)",
    mixing.FixedCapacity: "with capacity lowered",
    mixing.Window: "with window lowered",
    mixing.EvenOnly: "an odd run",
}


def assert_refused(job, make, *phrases, **options):
    model = job.build(make)
    opt, stream = sgd(model), torch.get_rng_state()
    with refusal("context_parallel=2", *phrases):
        job.prepare(model, opt, **SPLIT, **options)
    assert torch.equal(torch.get_rng_state(), stream)
    job.assert_untouched(model, make)


def lfm2():
    return _build("Lfm2ForCausalLM", **DEEP, layer_types=["full_attention", "full_attention", "conv", "full_attention"])


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_block_that_mixes_tokens_outside_attention_is_refused_by_its_path(job):
    for mixer, phrase in TRAPS.items():
        assert_refused(job, partial(Language, mixer), "model.blocks.2", phrase)
    assert_refused(job, partial(Language, shifts_at=2), "model.blocks.2 (Block)")
    assert_refused(job, partial(mixing.SequenceFirst, mixing.Convolution), "model.blocks.1.mixer")
    job.assert_trains_as_alone(partial(Language, mixing.Convolution))  # as the error advises


@on_ranks(2, ["fsdp"], ["sim"])
def test_lfm2_is_refused_at_its_convolution(job):
    assert_refused(job, lfm2, "model.model.layers.2.conv (Lfm2ShortConv)", "leave context_parallel out")
    assert_refused(job, lambda: lfm2().bfloat16().requires_grad_(True), "layers.2.conv", chunked_loss=True)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_blocks_that_stay_exact_are_not_refused(job):
    for make in (partial(Language, mixing.Routed), mixing.MixesBetweenBlocks, mixing.SequenceFirst):
        job.assert_trains_as_alone(make, **SPLIT)
    for mixer in (mixing.Narrow, partial(mixing.Attention, dropout=0.5), partial(nn.Dropout, 0.5)):
        job.start(partial(Language, mixer), **SPLIT)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_hook_is_proved_with_its_block_and_sees_nothing_of_the_proof(job):
    model, seen = Language(), []
    model.blocks[0].register_forward_hook(lambda _module, _args, output: seen.append(output))
    flat = model.blocks[3].norm = nn.Sequential(nn.Flatten(0, 1), model.blocks[3].norm)
    flat[1].register_forward_hook(lambda _module, _args, output: output - output.mean(0))
    flat.register_forward_hook(lambda _module, args, output: output.view_as(args[0]))
    with refusal("model.blocks.3.norm"):
        job.prepare(model, **SPLIT)
    assert not seen


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_patched_forward_that_closes_over_the_models_own_is_proved(job):
    model = Language(mixing.Pooling)
    original = model.forward
    model.forward = MethodType(lambda _self, *args, **kwargs: original(*args, **kwargs), model)
    with refusal("model.blocks.2.mixer"):
        job.prepare(model, **SPLIT)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_model_with_unknown_inputs_is_proved_by_its_blocks_an_example_or_its_first_call(job):
    assert_refused(job, partial(mixing.TakesRecords, mixing.Convolution), "model.blocks.2.mixer")
    wrong = partial(mixing.NothingToGuess, mixing.Convolution)
    example = wrong().batch(torch.Generator())
    assert_refused(job, wrong, "model.blocks.1.mixer", "example=", example=example)
    model, _ = job.start(wrong, **SPLIT)
    for _ in range(2):
        with refusal("model.blocks.1.mixer", "the first batch"):
            model(**example)

    model, opt = job.start(mixing.NothingToGuess, **SPLIT)
    lengths = set()
    model.blocks[1].norm.register_forward_hook(lambda _module, args, _output: lengths.add(args[0].shape[1]))
    job.run(model, opt)
    assert lengths == {5 - job.rank}
    job.assert_weights(model, train_alone(mixing.NothingToGuess, 1))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_model_with_nothing_to_split_is_refused_unless_it_is_frozen_or_beside_another(job):
    assert_refused(job, partial(nn.Linear, 4, 4), "nothing to split", "blocks=")
    job.prepare(nn.Linear(4, 4).requires_grad_(False), **SPLIT)
    job.prepare(nn.Linear(4, 4), Language(), **SPLIT)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_adapters_and_four_bit_weights_hide_nothing_and_break_nothing(job):
    peft, bnb = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")

    def adapted(mixer):
        model = Language(mixer)
        for block in model.blocks:
            block.attention.out = bnb.nn.Linear4bit(16, 16, quant_type="nf4").to("cpu")
        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.3, target_modules=["qkv", "out"]))

    job.prepare(adapted(mixing.Tokenwise), **SPLIT)
    with refusal("blocks.2.mixer"):
        job.prepare(adapted(mixing.Pooling), **SPLIT)
    model = adapted(mixing.Tokenwise)
    model.blocks[1].attention.qkv.lora_dropout["default"] = mixing.Convolution().requires_grad_(False)
    with refusal("blocks.1.attention.qkv.lora_dropout.default"):
        job.prepare(model, **SPLIT)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_attention_implementation_that_cannot_run_here_is_proved_through_another(job):
    transformers = pytest.importorskip("transformers")

    def needs_a_gpu(*_, **__):
        raise RuntimeError("no kernel")

    transformers.AttentionInterface.register("needs_a_gpu", needs_a_gpu)
    right, wrong = _build("LlamaForCausalLM", **DEEP), lfm2()
    for model in (right, wrong):
        model.set_attn_implementation("needs_a_gpu")
    with refusal("layers.2.conv"):
        job.prepare(wrong, **SPLIT)
    assert job.prepare(right, **SPLIT).config._attn_implementation == "needs_a_gpu"


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_meta_model_is_refused_before_its_weights_are_read(job):
    sw.export(job.prepare(job.build(lfm2)), job.folder / "weights")
    with torch.device("meta"):
        model = lfm2()
    with refusal("layers.2.conv"):
        job.prepare(model, weights=job.folder / "weights", **SPLIT)
    assert all(param.is_meta for param in model.parameters())


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_model_of_one_length_is_proved_on_its_example(job):
    model = job.build_alone(partial(_build, "ViTForImageClassification", **SMALL, image_size=12, patch_size=4))
    images, lengths = torch.ones(2, 3, 12, 12), set()
    expected = model(pixel_values=images).logits
    model = job.prepare(model, example={"pixel_values": images}, **SPLIT)
    for norm in (each for name, each in model.named_modules() if name.endswith("layernorm_before")):
        norm.register_forward_hook(lambda _module, args, _output: lengths.add(args[0].shape[1]))
    torch.testing.assert_close(model(pixel_values=images).logits, expected)
    assert lengths == {5}


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_what_short_random_tokens_would_miss(job):
    ids = torch.ones(2, 48, dtype=torch.int64)
    assert_refused(job, partial(Language, mixing.LongerScaled), "blocks.2.mixer", example=(ids, ids))
    assert_refused(job, partial(mixing.Penalized, mixing.KeepsLoss), "keeps beside its output")
    peft = pytest.importorskip("peft")
    activated = peft.LoraConfig(r=2, task_type="CAUSAL_LM", alora_invocation_tokens=[49, 50])
    with refusal("layers.0"):
        job.prepare(peft.get_peft_model(_build("LlamaForCausalLM", **DEEP), activated), **SPLIT)
