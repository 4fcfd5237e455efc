"""Canary for `_compat/from_config.py`."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from shardwright._compat.from_config import build_from_config, is_pretrained_class


def test_it_builds_what_the_auto_class_builds():
    def tensors(model):
        return {name: (tensor.shape, tensor.dtype, tensor.device.type) for name, tensor in model.state_dict().items()}

    config = LlamaConfig(num_hidden_layers=1, dtype="bfloat16")
    with torch.device("meta"):
        ours, stock = build_from_config(LlamaForCausalLM, config), AutoModelForCausalLM.from_config(config)
    assert tensors(ours) == tensors(stock) and ours.dtype == torch.bfloat16
    assert is_pretrained_class(LlamaForCausalLM) and not is_pretrained_class(AutoModelForCausalLM)
