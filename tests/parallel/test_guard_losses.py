"""The ranks of a batch group are stopped when their losses or draws differ, and only then."""

import random
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from harness import on_ranks, refusal, sgd

CONTEXT, TENSOR = {"context_parallel": 2}, {"tensor_parallel": 2}
IDS = torch.arange(12).view(2, 6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.mlp(x)


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.reentrant, self.layer_drop = False, 0.0

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for block in self.blocks:
            if not (self.layer_drop and random.random() < self.layer_drop):
                x = checkpoint(block, x, use_reentrant=True) if self.reentrant else block(x)
        return self.head(x)


def loss_of(model):
    logits = model(IDS)
    return F.cross_entropy(logits.flatten(0, 1), IDS.flatten().to(logits.device))


def penalized(model):
    kept = []
    with model.blocks[0].mlp[1].register_forward_hook(lambda _module, _args, output: kept.append(output)):
        return loss_of(model) + kept[0].abs().mean()


def by_rank(model):
    return loss_of(model) * (1 + sw.world().rank)


@on_ranks(2, ["fsdp"], ["cpu"], mesh=[CONTEXT, TENSOR])
def test_different_losses_are_refused_before_a_weight_changes(job, mesh):
    model, opt = job.start(Tiny, **mesh)
    for run in [
        lambda: by_rank(model).backward(),
        lambda: sw.backward(loss_of(model), weight=1 + job.rank),
        lambda: (model(IDS), model(IDS).backward(torch.full((2, 6, 32), 1.0 + job.rank))),  # call 4 is due
    ]:
        run()
        with refusal("ranks 0 and 1 share a batch", "but backpropagated", "a hook", f"remove {next(iter(mesh))}"):
            opt.step()
        opt.zero_grad()
    job.assert_weights(model, job.build_alone(Tiny), 0)

    model, opt = job.start(Tiny, **mesh)
    with refusal("different losses"):
        opt.step(lambda: (loss := by_rank(model), loss.backward())[0])
    job.assert_weights(model, job.build_alone(Tiny), 0)

    model = job.prepare(job.build(Tiny), **mesh)
    by_rank(model).backward()
    with refusal("different losses"):
        model(IDS)

    model, opt = job.start(Tiny, audit=False, **mesh)
    by_rank(model).backward()
    opt.step()


@on_ranks(2, ["fsdp"], ["cpu"], mesh=[CONTEXT, TENSOR])
def test_a_penalty_on_a_ranks_own_tokens_or_features_is_refused(job, mesh):
    model, opt = job.start(Tiny, **mesh)
    with refusal("inside a block"):
        penalized(model).backward()
        opt.step()


@on_ranks(2, ["fsdp"], ["sim"], mesh=[CONTEXT, TENSOR])
def test_equal_losses_go_on_whatever_else_the_ranks_do(job, mesh):
    def train(model, opt, rank):
        model.reentrant = True
        probe = torch.ones(1, requires_grad=True)
        for _ in range(2):
            loss = loss_of(model)
            if rank == 0:
                (probe * loss.item()).sum().backward()
                random.random(), numpy.random.rand(), torch.rand(())
            (loss * (1 + 1e-6 * rank)).backward()
            opt.step(), opt.zero_grad()
        model.reentrant = False
        logits = model(IDS)
        logits.square().mean().backward(retain_graph=True)
        logits.backward(torch.full_like(logits, 0.01))
        (loss_of(model) + torch.nan).backward()
        opt.step(), opt.zero_grad()

    model, opt = job.start(Tiny, **mesh)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shardwright")
        train(model, opt, job.rank)
    alone = job.build_alone(Tiny)
    train(alone, sgd(alone), 0)
    job.assert_weights(model, alone)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_accelerator_compares_the_losses_of_a_whole_window(job):
    pytest.importorskip("accelerate")
    accelerator = sw.Accelerator(device="cpu", gradient_accumulation_steps=3, **TENSOR)
    model = job.build(Tiny)
    model, opt = accelerator.prepare(model, sgd(model))
    with refusal("different losses"):
        for loss in (loss_of, loss_of, by_rank):
            with accelerator.accumulate(model):
                accelerator.backward(loss(model))
                opt.step(), opt.zero_grad()
    job.assert_weights(model, job.build_alone(Tiny), 0)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_difference_that_may_be_rounding_warns_once(job):
    model, opt = job.start(Tiny, precision="bf16", **TENSOR)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            (loss_of(model) * (1 + 0.005 * job.rank)).backward()
            opt.step(), opt.zero_grad()
    assert sum("may be rounding" in str(each.message) for each in caught) == (job.rank == 0)


@on_ranks(2, ["fsdp"], ["cpu"], mesh=[CONTEXT, TENSOR])
def test_one_ranks_draw_is_refused_only_from_a_stream_that_all_use(job, mesh):
    model, _ = job.start(Tiny, **mesh)
    model.layer_drop = 0.01
    sw.seed(0)
    if job.rank == 0:
        random.random()
    model(IDS)
    expected = random.Random(0)
    assert random.random() == [expected.random() for _ in range(4)][-1]  # after rank 0's draw, and the two blocks'
    if job.rank == 0:
        random.random()
    with refusal("random streams (python) differ", "a generator of its own"):
        model(IDS)


@on_ranks(2, ["fsdp"], ["cpu"], mesh=[CONTEXT, TENSOR])
def test_advice_to_use_another_engine_says_to_remove_the_option(job, mesh):
    advice = f"also remove {next(iter(mesh))}."
    model = job.build(Tiny)
    _earlier = job.prepare(nn.Sequential(model.head), engine="ddp")
    with refusal("prepared already", advice):
        job.prepare(model, **mesh)
    model, _ = job.start(Tiny, **mesh)
    with refusal("create_graph=True", advice):
        loss_of(model).backward(create_graph=True)


@pytest.mark.parametrize("name", ["context_parallel", "tensor_parallel"])
def test_true_is_no_size(name):
    with refusal("number of ranks", f"{name}=2"):
        sw.Options(**{name: True})
