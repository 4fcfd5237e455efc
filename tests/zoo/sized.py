"""Models just large enough for their memory to be measured, each with one micro-batch."""

import pytest
import torch
from torch import nn

from zoo.real import _build

_TEXT = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}


def tokens(rows=4, length=48, vocabulary=500):
    ids = torch.randint(3, vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def llama(**settings):
    return _build("LlamaForCausalLM", **{**_TEXT, "vocab_size": 500, **settings}), tokens()


def wide_llama():
    """Its weights outweigh its activations."""
    return llama(hidden_size=192, intermediate_size=512, vocab_size=2000)[0], tokens(1, 16)


def tied_gpt2():
    sizes = {"n_embd": 64, "n_layer": 3, "n_head": 4, "vocab_size": 3000, "n_positions": 64}
    return _build("GPT2LMHeadModel", **sizes, bos_token_id=1, eos_token_id=2), tokens(2, 32)


def lora():
    peft = pytest.importorskip("peft")
    model, _ = llama(hidden_size=128, intermediate_size=384)
    return peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=8, target_modules="all-linear")), tokens(2, 32)


def mixtral():
    settings = {"num_key_value_heads": 2, "num_local_experts": 4, "experts_implementation": "eager"}
    return _build("MixtralForCausalLM", **{**_TEXT, "num_hidden_layers": 2}, vocab_size=500, **settings), tokens()


def vit():
    model = _build("ViTForImageClassification", **_TEXT, image_size=32, patch_size=4)
    return model, {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 0, 1])}


def resnet():
    model = _build("ResNetForImageClassification", embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    return model, {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.arange(8) % 2}


def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    sizes = {"sample_size": 16, "block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
    model = pytest.importorskip("diffusers").UNet2DModel(**blocks, **sizes)
    return model, {"sample": torch.randn(4, 3, 16, 16), "timestep": torch.arange(4)}


class Stack(nn.Module):
    """Eight residual blocks that return a loss."""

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


def stack(rows=512):
    return Stack(), {"x": torch.randn(rows, 64, generator=torch.Generator().manual_seed(0))}


def loss_of(output):
    if isinstance(output, torch.Tensor):
        return output
    return output.loss if "loss" in output else nn.functional.mse_loss(output.sample, torch.zeros_like(output.sample))
