"""Rotary frequencies that only a constructor computes, as in transformers 4, are filled in a meta model."""

import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwright as sw
from harness import on_ranks, refusal, sgd, train_alone
from zoo import real
from zoo.plain import WIDTH, Net


def frequencies(config, device):
    return config.theta ** -torch.linspace(0, 1, WIDTH, device=device), 1.0


class Rotary(nn.Module):
    """Has the attributes of transformers 4's rotary embeddings, and like them no initializer."""

    def __init__(self):
        super().__init__()
        self.config, self.rope_init_fn = SimpleNamespace(theta=10.0), frequencies
        self.register_buffer("inv_freq", self.rope_init_fn(self.config, None)[0], persistent=False)
        self.original_inv_freq = self.inv_freq

    def forward(self, x):
        return x * self.inv_freq.cos() + self.original_inv_freq


class Rotating(Net):
    def __init__(self):
        super().__init__()
        self.rotary_emb = Rotary()

    def features(self, x):
        return self.encode(self.rotary_emb(x))


@on_ranks(2, ["ddp", "fsdp"])
def test_a_meta_model_with_weights_trains_as_the_real_one(job):
    file = job.folder / "model.safetensors"
    with sw.world(job.device_type).main_first():
        if job.rank == 0:
            save_file(job.build_alone(Rotating).state_dict(), file)
    with torch.device("meta"):
        model = Rotating()
    model, opt = job.prepare(model, sgd(model), weights=file)
    job.run(model, opt)
    job.assert_weights(model, train_alone(Rotating, job.size))


@on_ranks(1, ["single"], ["cpu"])
def test_another_buffer_that_transformers_4_leaves_empty_gets_the_version_named(job):
    with torch.device("meta"):
        model = real.llama()
        model.register_buffer("scale", torch.ones(1), persistent=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
        with refusal("nothing fills model.scale", "transformers 4.57.1", "transformers>=5"):
            job.prepare(model)
