"""Models just large enough for their memory to be measured, each with one micro-batch.

`scale` widens them for a GPU, where the allocator's rounding and the kernels' workspaces would outweigh them.
"""

import gc

import pytest
import torch
from torch import nn

import shardwright as sw
from zoo.real import _build


def _sizes(width, layers=4):
    return {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "num_attention_heads": 4}


def tokens(rows=4, length=48):
    ids = torch.randint(3, 500, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def llama(scale=1, **settings):
    return _build("LlamaForCausalLM", **{**_sizes(64 * scale), "vocab_size": 500, **settings}), tokens(4, 48 * scale)


def wide_llama(scale=1):
    """Its weights outweigh its activations."""
    return _build("LlamaForCausalLM", **_sizes(128 * scale, 3), vocab_size=2000), tokens(1, 16)


def tied_gpt2(scale=1):
    sizes = {"n_embd": 64 * scale, "n_layer": 3, "n_head": 4, "vocab_size": 3000 * scale, "n_positions": 32 * scale}
    return _build("GPT2LMHeadModel", **sizes, bos_token_id=1, eos_token_id=2), tokens(2, 32 * scale)


def large_embedding(scale=1):
    """The gradients of its tied embedding outweigh all else."""
    sizes = {"n_embd": 64 * scale, "n_layer": 2, "n_head": 4, "vocab_size": 10000 * scale, "n_positions": 16}
    return _build("GPT2LMHeadModel", **sizes, bos_token_id=1, eos_token_id=2), tokens(1, 16)


def lora(scale=1):
    peft = pytest.importorskip("peft")
    model = _build("LlamaForCausalLM", **_sizes(128 * scale, 2), vocab_size=500).bfloat16()
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")), tokens(2, 32 * scale)


def mixtral(scale=1):
    experts = {"num_key_value_heads": 2, "num_local_experts": 4, "experts_implementation": "eager"}
    return _build("MixtralForCausalLM", **_sizes(64 * scale, 2), vocab_size=500, **experts), tokens(4, 48 * scale)


def t5(scale=1):
    sizes = {"d_model": 64 * scale, "d_kv": 16 * scale, "d_ff": 128 * scale, "num_layers": 2, "num_heads": 4}
    model = _build("T5ForConditionalGeneration", **sizes, vocab_size=500, decoder_start_token_id=0)
    return model, {"input_ids": tokens(2, 96 * scale)["input_ids"], "labels": tokens(2, 24 * scale)["labels"]}


def vit(scale=1):
    model = _build("ViTForImageClassification", **_sizes(64 * scale), image_size=32, patch_size=4)
    return model, {"pixel_values": torch.randn(4 * scale, 3, 32, 32), "labels": torch.arange(4 * scale) % 2}


def resnet(scale=1):
    model = _build("ResNetForImageClassification", embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    return model, {"pixel_values": torch.randn(8, 3, 64 * scale, 64 * scale), "labels": torch.arange(8) % 2}


def unet(scale=1):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    sizes = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
    model = pytest.importorskip("diffusers").UNet2DModel(**blocks, **sizes)
    return model, {"sample": torch.randn(4, 3, 16 * scale, 16 * scale), "timestep": torch.arange(4)}


class Stack(nn.Module):
    """Eight residual blocks, and a loss."""

    def __init__(self, width=64):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(8)
        )
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).square().mean()

    def batch(self, generator):
        return {"x": torch.randn(512, self.head.in_features, generator=generator)}


def stack(scale=1):
    model = Stack(64 * scale)
    return model, model.batch(torch.Generator().manual_seed(0))


def loss_of(output):
    if isinstance(output, torch.Tensor):
        return output
    return output.loss if "loss" in output else nn.functional.mse_loss(output.sample, torch.zeros_like(output.sample))


def predicted_and_measured(model, batch, optimizer, **options):
    """The peak that `explain` gives, and the highest that any rank's device records in a second step."""
    opt = optimizer(model)
    predicted = sw.explain(model, opt, example=batch, **options).memory.peak
    nn.Linear(8, 8, device=sw.world().device)(torch.ones(8, 8, device=sw.world().device)).sum().backward()  # workspaces
    while gc.collect():  # an earlier model may take two rounds to go
        pass
    before = torch.accelerator.memory_allocated()
    model, opt = sw.prepare(model.train(), opt, example=batch, **options)
    for _ in range(2):
        torch.accelerator.reset_peak_memory_stats()
        for _ in range(options.get("accumulate", 1)):
            sw.backward(loss_of(model(**batch)))
            opt.step()
            opt.zero_grad()
    return predicted, max(sw.world().control.gather("peaks", torch.accelerator.max_memory_allocated() - before))
