"""FSDP cuts a tensor with too few rows along another dimension, and nothing else shows it."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwright as sw
from harness import adamw, on_ranks, refusal, sgd, train_alone


class Mixture(nn.Module):
    """Three experts in one tensor, as transformers keeps Mixtral's."""

    def __init__(self, width=8):
        super().__init__()
        self.router = nn.Linear(width, 3, bias=False)
        self.experts = nn.Parameter(torch.randn(3, width, width) / width)

    def forward(self, x):
        return x + torch.einsum("be,bi,eio->bo", self.router(x).softmax(-1), x, self.experts).tanh()


class Experts(nn.Module):
    width = 8

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Mixture(self.width), Mixture(self.width))
        self.head = nn.Linear(self.width, 1, bias=False)

    def batch(self, generator):
        return {"x": torch.randn(4, self.width, generator=generator)}

    def forward(self, x):
        return (self.head(self.blocks(x)) - 1).square().mean()


class WideExperts(Experts):
    width = 768  # so that a rank's piece of each expert is over a mebibyte


class Normalized(torch.optim.Optimizer):
    """Needs each gradient's norm, so it is not elementwise."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.sub_(0.1 * param.grad / param.grad.norm())


@on_ranks(
    2,
    ["fsdp"],
    ["cpu", "sim"],
    options=[{}, {"max_grad_norm": 0.1, "accumulate": 2}, {"offload": "optimizer"}, {"offload": "all"}],
)
def test_each_rank_holds_half_and_the_numbers_are_the_same(job, options):
    model, _ = job.assert_trains_as_alone(Experts, adamw, **options)
    assert all(param.to_local().numel() * job.size == param.numel() for param in model.parameters())


@on_ranks(4, ["fsdp"], ["cpu"], shard_size=[2, 4])
def test_so_it_is_on_four_ranks(job, shard_size):
    model, _ = job.assert_trains_as_alone(Experts, shard_size=shard_size, max_grad_norm=0.1)
    assert all(param.to_local().numel() * shard_size == param.numel() for param in model.parameters())


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_optimizer_that_needs_whole_matrices_gets_them_from_columns_too(job):
    model, _ = job.assert_trains_as_alone(Experts, Normalized)
    assert all(param.to_local().numel() * job.size == param.numel() for param in model.parameters())
    model = job.prepare(job.build(Experts))
    job.run(model, job.prepare(Normalized(model)))
    job.assert_weights(model, train_alone(Experts, job.size, Normalized))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_one_that_fails_on_columns_is_told_to_be_prepared(job):
    class RowsOnly(Normalized):
        def step(self, closure=None):
            assert not any(p.is_shard(1) for p in getattr(self.param_groups[0]["params"][0], "placements", ()))
            super().step()

    model = job.prepare(job.build(Experts))
    with refusal("sharded columns", "Pass it to prepare()"):
        job.run(model, RowsOnly(model))
    job.assert_trains_as_alone(Experts, RowsOnly)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_small_head_on_an_even_model_keeps_rows(job):
    model = job.prepare(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)))
    assert model[1].weight.placements[0].is_shard(0)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_state_from_before_prepare_and_a_loaded_state_dict_are_cut_alike(job):
    model = job.build_alone(Experts)
    opt = adamw(model)
    job.run_alone(model, opt, [0])
    trained = {key: value.clone() for key, value in model.state_dict().items()}
    model.load_state_dict(job.build_alone(Experts).state_dict())
    model, opt = job.prepare(model, opt)
    model.load_state_dict(trained)
    job.run(model, opt, [1, 2])
    job.assert_weights(model, train_alone(Experts, job.size, adamw))


@on_ranks(2, ["fsdp"], ["cpu", "sim"], make=[Experts, WideExperts])
def test_a_rank_takes_only_its_share_of_a_weights_file(job, make):
    alone, file = job.build_alone(make), job.folder / f"{job.rank}.safetensors"
    save_file(alone.state_dict(), file)
    with torch.device("meta"):
        model = make()
    job.prepare(nn.Linear(2, 2))  # which connects the devices
    if job.device_type == "sim":
        with job.counting() as counts:
            model = job.prepare(model, weights=file)
        assert counts["bytes_in"] == pytest.approx(sum(p.nbytes for p in alone.parameters()) / job.size, abs=64)
    else:
        model = job.prepare(model, weights=file)
    job.assert_weights(model, alone, 0)


def test_mixtral_on_16_ranks_takes_an_even_share():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=2))
    even = sum(param.nbytes for param in model.parameters()) / 16
    plan = sw.explain(model, sgd(model), world_size=16, engine="fsdp").to_dict()
    assert even <= plan["memory"]["weights"] <= 1.01 * even
