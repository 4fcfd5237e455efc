"""transformers and accelerate still note on a model what we read there. A rename would silently read as "nothing"."""

import inspect

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

from shardwright._compat import pretrained

transformers = pytest.importorskip("transformers")


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=16))


def test_models_declare_their_blocks_fp32_modules_and_obsolete_keys():
    assert pretrained.no_split_classes(gpt2()) == ["GPT2Block"]
    with torch.device("meta"):
        t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=1))
    assert pretrained.fp32_modules(t5) == ["wo"]
    assert any("relative_attention_bias" in pattern for pattern in pretrained.obsolete_key_patterns(t5))


def test_a_model_initializes_one_submodule():
    model = gpt2()
    nn.init.zeros_(model.transformer.wte.weight)
    getattr(model, pretrained.INIT_WEIGHTS)(model.transformer.wte)
    assert model.transformer.wte.weight.any()


def test_checkpointed_blocks_call_the_function_that_they_are_given():
    model, calls = gpt2().train(), []

    def run(function, *args, **kwargs):
        calls.append(function)
        return function(*args, **kwargs)

    model.gradient_checkpointing_enable()
    for module in model.modules():
        pretrained.replace_checkpoint_function(module, run)
    model(torch.zeros(1, 2, dtype=torch.long))
    assert len(calls) == 2


@pytest.mark.parametrize("offload", [False, True])
def test_a_device_maps_hook_is_seen(offload):
    layer = nn.Linear(1, 1)
    assert not pretrained.is_dispatched(layer)
    add_hook_to_module(layer, AlignDevicesHook("cpu", offload=offload))
    assert pretrained.is_dispatched(layer) and pretrained.is_offloaded(layer) == offload


def test_an_added_adapter_and_unsaved_keys_are_seen(tmp_path):
    peft, model = pytest.importorskip("peft"), gpt2()
    model._keys_to_ignore_on_save = {"transformer.wpe.weight"}
    model.save_pretrained(tmp_path)
    (key,) = pretrained.unsaved_keys(model)
    assert key in model.state_dict() and key.encode() not in (tmp_path / "model.safetensors").read_bytes()
    assert pretrained.to_original_keys(model, model.state_dict()).keys() == model.state_dict().keys()
    assert not pretrained.has_added_adapter(model)
    model.add_adapter(peft.LoraConfig(fan_in_fan_out=True))
    assert pretrained.has_added_adapter(model)
    assert list(inspect.signature(getattr(peft.LoraModel, pretrained.ADAPT_LAYER)).parameters)[3] == "target"


def test_a_config_keeps_its_attention_implementation_under_this_name():
    config = pytest.importorskip("transformers").LlamaConfig(attn_implementation="eager")
    assert vars(config)[pretrained.ATTENTION_IMPLEMENTATION] == "eager"
