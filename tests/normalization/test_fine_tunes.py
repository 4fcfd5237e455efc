"""`weights=` under a new head, with `fresh=`, and under adapters that start from the base."""

import ast
import copy
import re
import warnings
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwright as sw
from harness import ALL, assert_close, on_ranks, refusal, sgd
from zoo import real
from zoo.plain import Net

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")


def on_meta(make):
    with torch.device("meta"):
        return make()


def written(job, write):
    if job.rank == 0:
        write()
    sw.world(job.device_type).barrier()


@contextmanager
def warned(*phrases, times=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(each.message) for each in caught if str(each.message).startswith("shardwright")]
    assert len(ours) == times and all(phrase in text for text in ours for phrase in phrases), ours


def build(kind, seed=0, **settings):
    torch.manual_seed(seed)
    kind = getattr(transformers, kind)
    sizes = {"vision_config": real.VISION, "text_config": real.TEXT} if "CLIP" in kind.__name__ else real.TEXT
    return kind(kind.config_class(**{**sizes, **settings}))


def normalized(make, **options):
    return sw.normalize(on_meta(make), device="cpu", **options)


def adapted(model, **settings):
    torch.manual_seed(7)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"], **settings}))


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.value = model, nn.Linear(16, 1)


# New heads


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        ("LlamaForCausalLM", "LlamaForSequenceClassification"),
        ("LlamaModel", "LlamaForCausalLM"),
        ("LlamaForCausalLM", "LlamaModel"),
        ("BertForMaskedLM", "BertForSequenceClassification"),
        ("BertForPreTraining", "BertForMaskedLM"),
        ("BertModel", "BertForMaskedLM"),
        ("BertModel", "BertForTokenClassification"),
        ("CLIPModel", "CLIPForImageClassification"),
    ],
)
def test_a_file_of_another_task_loads_as_from_pretrained_loads_it(tmp_path, saved, wanted):
    build(saved).save_pretrained(tmp_path)
    stock, report = getattr(transformers, wanted).from_pretrained(tmp_path, output_loading_info=True)
    with warned("another task"):
        ours = normalized(lambda: build(wanted), weights=tmp_path).state_dict()
    for key, expected in stock.state_dict().items():
        if key in report["missing_keys"] and expected.dim() > 1:
            assert 0.5 < ours[key].std() / expected.std() < 2, key
        else:
            assert torch.equal(ours[key], expected), key


@on_ranks(2, ALL, ["cpu"])
def test_a_new_head_under_peft_is_the_same_on_every_engine_and_any_number_of_ranks(job):
    def make(seed=0):
        return adapted(build("LlamaForSequenceClassification", seed), task_type="SEQ_CLS")

    written(job, lambda: build("LlamaForCausalLM").save_pretrained(job.folder))
    expected = normalized(make, weights=job.folder)
    head = expected.base_model.model.score
    assert torch.equal(head.original_module.weight, head.modules_to_save.default.weight)
    model = on_meta(make)
    if job.rank:
        torch.manual_seed(job.rank)
    with warned("in need of training: score.weight.", "Not used: lm_head.weight.", times=int(job.rank == 0)):
        model = job.prepare(model, weights=job.folder)
    job.assert_weights(model, expected, 0)


def test_a_wrapper_takes_the_inner_models_file_or_its_own(tmp_path):
    body = build("LlamaForCausalLM")
    body.save_pretrained(tmp_path / "inner")
    save_file(Wrapper(body).state_dict(), tmp_path / "own.safetensors")

    def make():
        return Wrapper(adapted(build("LlamaForSequenceClassification"), use_dora=True))

    with refusal("Missing from the file: value.weight, value.bias.", "fresh=['value']"):
        normalized(make, weights=tmp_path / "inner")
    for options in ({"weights": tmp_path / "inner", "fresh": "value"}, {"weights": tmp_path / "own.safetensors"}):
        with warned("model.score.weight"):
            model = normalized(make, **options)
        assert torch.equal(model.model.get_input_embeddings().weight, body.model.embed_tokens.weight)


def test_a_saved_copy_of_a_tied_head_is_read_and_not_initialized(tmp_path):
    body = build("LlamaForCausalLM", tie_word_embeddings=True)
    body.save_pretrained(tmp_path)
    model = on_meta(lambda: adapted(build("LlamaForCausalLM", tie_word_embeddings=True), modules_to_save=["lm_head"]))
    with warned(times=0):
        sw.normalize(model, weights=tmp_path, device="cpu")
    assert torch.equal(model.lm_head.modules_to_save.default.weight, body.lm_head.weight)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [({"num_labels": 5}, "Of another shape: score.weight"), ({"num_hidden_layers": 3}, "file: model.layers.2.")],
)
def test_any_other_mismatch_is_refused_with_a_value_of_fresh_that_works(tmp_path, settings, problem):
    saved = build("LlamaForSequenceClassification")
    saved.save_pretrained(tmp_path)
    model = on_meta(lambda: build("LlamaForSequenceClassification", **settings))
    with pytest.raises(sw.ShardwrightError, match=problem) as caught:
        sw.normalize(model, weights=tmp_path, device="cpu")
    fresh = ast.literal_eval(re.search(r"fresh=(\[.*\])", str(caught.value))[1])
    with warned(times=0):
        sw.normalize(model, weights=tmp_path, device="cpu", fresh=fresh)
    assert len(fresh) == 1 and torch.equal(model.model.embed_tokens.weight, saved.model.embed_tokens.weight)
    with refusal("Not in the model: model.layers.1."):
        normalized(lambda: build("LlamaForCausalLM", num_hidden_layers=1), weights=tmp_path)


# fresh=


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_fresh_parts_are_not_read(job):
    file, saved = (
        job.folder / "w.safetensors",
        {key: value + 1 for key, value in job.build_alone(Net).state_dict().items()},
    )
    written(job, lambda: save_file(saved, file))
    own = {key: value for key, value in job.build_alone(Net).state_dict().items() if key.startswith("head.")}
    job.assert_weights(job.prepare(job.build(Net), weights=file, fresh=["model.head"]), saved | own, 0)
    weights = job.weights(job.prepare(on_meta(Net), weights=file, fresh="head.w*"))
    assert [key for key in saved if not torch.equal(weights[key], saved[key])] == ["head.weight"]

    model = job.build(Net)
    with refusal("fresh: 'haed' matches nothing", "'head'"):
        job.prepare(model, weights=file, fresh=["haed"])
    with refusal("no weights= is given"):
        job.prepare(model, fresh=["head"])
    with refusal("passed different options"):
        job.prepare(model, weights=file, fresh=["head"] * job.rank)
    job.assert_untouched(model, Net)


def test_fresh_weights_stay_tied(tmp_path):
    def make(**settings):
        return build("LlamaForCausalLM", tie_word_embeddings=True, **settings)

    make().save_pretrained(tmp_path)
    with warned("also initializes model.model.embed_tokens.weight"):
        model = normalized(make, weights=tmp_path, fresh=["lm_head"])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not torch.equal(model.lm_head.weight, make().lm_head.weight)
    with warned(times=0):
        normalized(lambda: make(vocab_size=60), weights=tmp_path, fresh=["model.embed_tokens"])


# Adapters


def llama(seed=0):
    torch.manual_seed(seed)
    return real.llama(initializer_range=0.2, pad_token_id=None)


def logits(model):
    with torch.no_grad():
        return {"logits": model(input_ids=torch.arange(8)[None]).logits.cpu()}


@on_ranks(2, ALL, ["cpu", "sim"])
def test_pissa_and_dora_train_from_a_meta_model_as_from_loaded_weights(job):
    def make():
        return adapted(llama(), init_lora_weights="pissa", use_dora=True)

    written(job, lambda: llama().save_pretrained(job.folder))
    model, expected = on_meta(make), make()
    model, opt = job.prepare(model, sgd(model), weights=job.folder)
    job.assert_weights(model, expected)
    job.run(model, opt, [0])
    job.run_alone(expected, sgd(expected), [0])
    job.assert_weights(model, expected)


@pytest.mark.slow
@on_ranks(3, ["fsdp"], ["cpu"])
def test_ranks_agree_on_a_start_whatever_each_of_them_holds(job):
    def make(seed=1, start="olora"):
        return adapted(llama(seed), init_lora_weights=start)

    written(job, lambda: llama().save_pretrained(job.folder))
    job.assert_weights(job.prepare(on_meta(make) if job.rank else make(), weights=job.folder), make(0))
    randomized = job.prepare(on_meta(lambda: make(start="pissa_niter_2")), weights=job.folder)
    again = on_meta(lambda: make(start="pissa_niter_2"))
    torch.manual_seed(99)
    job.assert_weights(randomized, sw.normalize(again, weights=job.folder, device="cpu"), 0)
    assert_close(logits(randomized), logits(llama()), 1e-4)
    unloaded = job.prepare(on_meta(make))  # its base comes from the initializer
    job.assert_weights(unloaded, normalized(make), 0)


STARTS = {
    "dora": {"use_dora": True},
    "random dora": {"use_dora": True, "init_lora_weights": False},
    "dora on tied weights": {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]},
    "pissa": {"init_lora_weights": "pissa", "rank_pattern": {"up_proj": 3}},
    "olora": {"init_lora_weights": "olora"},
    "tokens": {"trainable_token_indices": [3, 5]},
}


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("start", STARTS)
def test_a_start_follows_the_base_that_replaces_the_one_it_was_made_on(tmp_path, start):
    llama().save_pretrained(tmp_path)
    expected = adapted(llama(), **STARTS[start])
    with warned(times=0):
        model = sw.normalize(adapted(llama(1), **STARTS[start]), weights=tmp_path, device="cpu")
    assert_close(model.state_dict(), expected.state_dict())
    if start != "random dora":
        assert_close(logits(normalized(lambda: adapted(llama(1), **STARTS[start]), weights=tmp_path)), logits(expected))


def test_randomized_pissa_starts_again_on_a_model_that_has_values(tmp_path):
    llama().save_pretrained(tmp_path)
    model = sw.normalize(adapted(llama(1), init_lora_weights="pissa_niter_2"), weights=tmp_path, device="cpu")
    assert_close(logits(model), logits(llama()), 1e-4)


@pytest.mark.parametrize("start", ["dora", "pissa"])
def test_a_trained_adapter_keeps_its_values(tmp_path, start):
    llama().save_pretrained(tmp_path / "base")
    trained = adapted(llama(), **STARTS[start])
    for weight in trained.parameters():
        if weight.requires_grad:
            weight.data += 0.1
    trained.save_pretrained(tmp_path / "adapter")
    torch.save(trained.state_dict(), tmp_path / "whole.pt")
    model = peft.PeftModel.from_pretrained(llama(1), tmp_path / "adapter", is_trainable=True, torch_device="cpu")
    anew = copy.deepcopy(model)
    with warned("keep their values", "fresh="):
        assert_close(logits(sw.normalize(model, weights=tmp_path / "base", device="cpu")), logits(trained))
    sw.normalize(anew, weights=tmp_path / "base", device="cpu", fresh=["*.lora_*"])
    assert_close(logits(anew), logits(llama()), 1e-4)
    whole = normalized(lambda: adapted(llama(), **STARTS[start]), weights=tmp_path / "whole.pt")
    assert_close(logits(whole), logits(trained))


def test_other_methods_start_as_peft_starts_them_or_are_refused_by_name(tmp_path):
    def load(config):
        return normalized(lambda: peft.get_peft_model(llama(1), config), weights=tmp_path)

    llama().save_pretrained(tmp_path)
    for config in (peft.IA3Config(), peft.LNTuningConfig(), peft.AdaLoraConfig(total_step=9)):
        assert_close(logits(load(config)), logits(llama()))
    prompt = load(
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB")
    )
    vocabulary = llama().lm_head.weight.tolist()
    assert all(row in vocabulary for row in prompt.get_prompt(1)[0].tolist())
    with refusal("q_proj has an adapter of VeraConfig", "Load the base model before"):
        load(peft.VeraConfig())
    with refusal("init_lora_weights='lora_ga'", "on data"):
        load(peft.LoraConfig(init_lora_weights="lora_ga", lora_ga_config=peft.LoraGAConfig()))
