"""Adapters are saved, loaded and merged as peft does it in one process."""

import gc

import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from harness import SHARDED_WEIGHTS, assert_close, on_ranks, refusal, sgd, train_alone
from harness.folders import assert_same_files, files_in
from shardwright.checkpoint.export import export_checkpoint
from zoo import real

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


def lora_config(**settings):
    return peft.LoraConfig(**{"r": 2, "init_lora_weights": False, **LAYERS, **settings})


def base(**settings):
    """Its table is too large for ZeRO-3 to keep gathered."""
    return real.llama(**{"num_hidden_layers": 1, "attention_bias": True, "vocab_size": 6301, **settings})


def tuned(config, **settings):
    model = peft.get_peft_model(base(**settings), config)
    model.batch = real.tokens
    return model


def dora_with_biases_and_a_head():
    return tuned(lora_config(use_dora=True, bias="all", modules_to_save=["lm_head"]))


def lora_on_the_embedding():
    return tuned(lora_config(target_modules=["embed_tokens", "q_proj"]), tie_word_embeddings=False)


def trainable_tokens():
    return tuned(lora_config(trainable_token_indices=[4, 9, 30]))


def two_adapters():
    model = tuned(lora_config())
    model.add_adapter("second", lora_config(r=3, target_modules=["k_proj"]))
    return model


def ia3():
    return tuned(peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]))


def pruned_adalora():
    model = tuned(peft.AdaLoraConfig(init_r=3, target_r=2, total_step=9, **LAYERS))
    ranks = [name.removeprefix("base_model.model.") for name, _ in model.named_parameters() if "lora_E" in name]
    model.peft_config["default"].rank_pattern = {name: [True, False, True] for name in ranks}
    return model


def vera():
    return tuned(peft.VeraConfig(r=2, init_weights=False, **LAYERS))


def loha():
    return tuned(peft.LoHaConfig(r=2, init_weights=False, **LAYERS))


def prompt_tuning():
    return tuned(peft.PromptTuningConfig(**PROMPT))


def prefix_tuning():
    return tuned(peft.PrefixTuningConfig(**PROMPT, prefix_projection=True, encoder_hidden_size=8))


def p_tuning():
    return tuned(peft.PromptEncoderConfig(**PROMPT, encoder_reparameterization_type="LSTM", encoder_hidden_size=8))


def added_by_transformers():
    model = base()
    model.add_adapter(lora_config())
    return model


METHODS = [
    *(dora_with_biases_and_a_head, prefix_tuning, two_adapters, added_by_transformers, lora_on_the_embedding),
    *(trainable_tokens, ia3, pruned_adalora, vera, loha, prompt_tuning, p_tuning),
]


def randomized(make):
    model = make()
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param), alpha=0.1)
    return model


def assert_saves_as_alone(job, make):
    model = job.prepare(job.build(lambda: randomized(make)))
    sw.export(model, job.folder / "exported")
    model.save_pretrained(job.folder / "saved")
    if job.rank == 0:
        job.build_alone(lambda: randomized(make)).save_pretrained(job.folder / "alone")
        for name in ("exported", "saved"):
            assert_same_files(job.folder / name, job.folder / "alone")


@pytest.mark.sampled(1)
@on_ranks(2, SHARDED_WEIGHTS, ["cpu"], make=METHODS)
def test_every_method_is_saved_as_by_its_library(job, make):
    assert_saves_as_alone(job, make)


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp", "single", "ddp", "zero2"])
def test_a_computed_prompt_is_saved_from_any_engine_and_device(job):
    assert_saves_as_alone(job, prefix_tuning)


@on_ranks(2, SHARDED_WEIGHTS, ["cpu"])
def test_grown_embeddings_are_exported_live_and_from_a_checkpoint(job):
    def grown():
        model = base()
        model.name_or_path = str(job.folder / "base")
        model.resize_token_embeddings(6310, mean_resizing=False)
        model = peft.get_peft_model(model, lora_config(modules_to_save=["norm"]))
        model.batch = real.tokens
        return model

    with sw.world().main_first():
        if job.rank == 0:
            base().config.save_pretrained(job.folder / "base")
    model, opt = job.start(grown)
    job.run(model, opt, [0])
    sw.export(model, job.folder / "live")
    sw.save(job.folder / "run", model)
    if job.rank == 0:
        train_alone(grown, job.size, steps=1).save_pretrained(job.folder / "alone")
        assert_same_files(job.folder / "live", job.folder / "alone")
        assert any("embed_tokens" in key for key in load_file(job.folder / "live/adapter_model.safetensors"))
        (job.folder / "alone/README.md").unlink()
        export_checkpoint(job.folder / "run", job.folder / "offline")
        assert_same_files(job.folder / "offline", job.folder / "alone")


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_export_opens_with_the_active_adapter_and_all_that_trains(job):
    def second_and_a_norm():
        model = two_adapters()
        model.set_adapter("second")
        model.base_model.model.model.norm.requires_grad_(True)
        return model

    (job.folder / "README.md").write_text("mine")
    model = job.prepare(job.build(second_and_a_norm))
    sw.export(model, job.folder, dtype="bf16")
    sw.export(model, job.folder / "one/file.safetensors", dtype="bf16")
    alone = job.build_alone(second_and_a_norm)
    expected = peft.get_peft_model_state_dict(alone, adapter_name="second")
    expected["base_model.model.model.norm.weight"] = alone.base_model.model.model.norm.weight
    for file in ("adapter_model.safetensors", "one/file.safetensors"):
        assert_close(load_file(job.folder / file), {key: value.bfloat16() for key, value in expected.items()}, 0)
    assert {"default/adapter_config.json", "second/adapter_config.json"} < set(files_in(job.folder))
    assert (job.folder / "README.md").read_text() == "mine" and files_in(job.folder / "one") == ["file.safetensors"]


@pytest.mark.slow
@on_ranks(2, SHARDED_WEIGHTS, ["cpu"])
def test_an_adapter_that_diffusers_added(job):
    def make():
        model = pytest.importorskip("diffusers").UNet2DConditionModel(
            block_out_channels=(4,),
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            layers_per_block=1,
            norm_num_groups=2,
            cross_attention_dim=4,
            attention_head_dim=2,
        )
        model.add_adapter(lora_config(target_modules=["to_q"]))
        return model

    model = job.prepare(job.build(make))
    sw.export(model, job.folder / "exported")
    model.save_lora_adapter(job.folder / "saved")
    if job.rank == 0:
        job.build_alone(make).save_lora_adapter(job.folder / "alone")
        for name in ("exported", "saved"):
            assert_same_files(job.folder / name, job.folder / "alone")


def logits(model):
    with torch.no_grad():
        return {"logits": model(**real.tokens(torch.Generator().manual_seed(5), ["input_ids"])).logits.cpu()}


@pytest.mark.sampled(1)
@on_ranks(2, [*SHARDED_WEIGHTS, "ddp"], make=[dora_with_biases_and_a_head, prompt_tuning])
def test_an_adapter_is_loaded_back_in_place_or_under_a_new_name(job, make):
    model, opt = job.start(make)
    job.run(model, opt, [0])
    sw.export(model, job.folder)
    sw.save(job.folder / "run", model, opt)
    expected = logits(train_alone(make, job.size, steps=1))
    for load in (
        lambda: sw.load(job.folder / "run", model, opt),
        lambda: peft.set_peft_model_state_dict(model, load_file(job.folder / "adapter_model.safetensors")),
        lambda: model.load_adapter(job.folder, "default", is_trainable=True, torch_device="cpu"),
    ):
        job.run(model, opt, [1])
        load()
        assert_close(logits(model), expected)
    if make is prompt_tuning:
        if job.rank == 0:
            with refusal("load() the checkpoint"):
                export_checkpoint(job.folder / "run", job.folder / "offline")
        return
    model = job.prepare(job.build(lambda: tuned(lora_config(target_modules=["q_proj"]))))
    model.load_adapter(job.folder, "best", torch_device="cpu")
    model.set_adapter("best")
    assert_close(logits(model), expected)
    if job.shards_weights:
        assert_close(logits(model.merge_and_unload()), expected)


@pytest.mark.slow
@on_ranks(2, SHARDED_WEIGHTS, ["cpu"])
def test_transformers_loads_an_adapter_and_peft_one_without_first_values(job):
    alone = job.build_alone(lambda: tuned(lora_config()))
    if job.rank == 0:
        alone.save_pretrained(job.folder)
    model = job.prepare(job.build(base))
    model.load_adapter(str(job.folder))
    assert_close(logits(model), logits(alone))
    model = job.prepare(job.build(lambda: tuned(lora_config(r=1))))
    model.load_adapter(job.folder, "other", low_cpu_mem_usage=True, torch_device="cpu")
    model.set_adapter("other")
    assert_close(logits(model), logits(alone))
    if job.engine == "zero3":
        with refusal("save_pretrained()"):
            peft.get_peft_model_state_dict(model)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_adapter_that_starts_from_sharded_weights_trains(job):
    model, alone = job.prepare(job.build(real.lora)), job.build_alone(real.lora)
    for each in (model, alone):
        torch.manual_seed(3)
        each.add_adapter("new", lora_config(target_modules=["k_proj"], use_dora=True, modules_to_save=["lm_head"]))
        each.set_adapter("new")
    job.run(model, job.prepare(sgd(model)))
    job.assert_weights(model, job.run_alone(alone, sgd(alone)))


def assert_merges_as_alone(job, make, **settings):
    model, opt = job.start(make)
    job.run(model, opt, [0])
    alone = train_alone(make, job.size, steps=1)
    for step in ("merge_adapter", "unmerge_adapter"):
        getattr(model, step)(), getattr(alone, step)()
        job.assert_weights(model, alone)
    model, alone = model.merge_and_unload(**settings), alone.merge_and_unload(**settings)
    del opt
    gc.collect()  # the result must not depend on the model that it came from
    job.assert_weights(model, alone)
    sw.export(model, job.folder / "exported")
    model.save_pretrained(job.folder / "saved")
    if job.rank == 0:
        alone.save_pretrained(job.folder / "alone")
        for name in ("exported", "saved"):
            assert_same_files(job.folder / name, job.folder / "alone")
    return model, alone


@on_ranks(2, SHARDED_WEIGHTS)
def test_a_merged_model_is_saved_and_still_runs(job):
    model, alone = assert_merges_as_alone(job, dora_with_biases_and_a_head, safe_merge=True)
    assert_close(logits(model), logits(alone))
    assert_close(*({"loss": each(**real.tokens(torch.manual_seed(1))).loss} for each in (model, alone)))
    prompt, settings = torch.tensor([[5, 6 + job.rank]]), {"max_new_tokens": 2 + job.rank, "do_sample": False}
    assert model.generate(prompt, **settings).tolist() == alone.generate(prompt, **settings).tolist()


@pytest.mark.slow
@on_ranks(2, [*SHARDED_WEIGHTS, "zero2"], ["cpu"], make=[lora_on_the_embedding, trainable_tokens, ia3, loha])
def test_other_methods_merge(job, make):
    assert_merges_as_alone(job, make)


@pytest.mark.slow
@on_ranks(2, SHARDED_WEIGHTS, ["cpu"])
def test_one_rank_cannot_merge_alone_and_unload_gives_the_base(job):
    model = job.prepare(job.build(dora_with_biases_and_a_head))
    if job.rank == 0:
        with refusal("merging an adapter needs every rank"):
            model.merge_adapter()
    sw.world().barrier()
    model, alone = model.unload(), job.build_alone(base)
    job.assert_weights(model, alone, 0)
    assert_close(logits(model), logits(alone))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_adapter_with_fewer_rows_than_ranks_is_loaded_again(job):
    def make():
        model = peft.get_peft_model(real.llama(), peft.IA3Config())
        model.batch = real.llama().batch
        return model

    model, opt = job.start(make)
    job.run(model, opt, [0])
    sw.export(model, job.folder / "best")
    job.run(model, opt, [1])
    model.load_adapter(job.folder / "best", "default", is_trainable=True)
    job.assert_weights(model, train_alone(make, job.size, steps=1))


@on_ranks(2, ["fsdp", "zero3"], ["cpu"], experts=[False, True])
def test_lora_on_parameters_which_peft_parametrizes_in_each_forward(job, experts):
    def make():
        base = real.mixtral() if experts else real.llama(hidden_size=64)
        targets = ["experts.gate_up_proj", "experts.down_proj"] if experts else ["q_proj.weight"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        model.batch = base.batch
        return model

    job.assert_trains_as_alone(make)
