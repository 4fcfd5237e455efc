"""Sparse gradients, which NCCL cannot reduce."""

import torch
from torch import nn

from harness import ALL, on_ranks, refusal, train_alone
from zoo.plain import WIDTH, Net


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, WIDTH, sparse=True)

    def features(self, x):
        return self.encode(x + self.table((x[:, 0].abs() * 4).long().clamp(max=8)))


class SometimesSparse(Sparse):
    def features(self, x):
        return super().features(x) if x[0, 0] > 0 else self.encode(x)


class TiedToADenseLayer(Sparse):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(WIDTH, 9)
        self.out.weight = self.table.weight

    def features(self, x):
        return super().features(x) + self.out(x)[:, :WIDTH]


class SometimesTied(TiedToADenseLayer):
    """The table's gradient is dense for some batches and sparse for others."""

    def features(self, x):
        return super().features(x) if x[0, 0] > 0 else Sparse.features(self, x)


class SkipGram(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4, sparse=True)
        self.contexts = nn.EmbeddingBag(20, 4, sparse=True)

    def batch(self, generator):
        return {"ids": torch.randint(20, (5, 3), generator=generator)}

    def forward(self, ids):
        return (self.words(ids[:, 0]) * self.contexts(ids[:, 1:])).sum(1).sigmoid().mean()


@on_ranks(2, ["single", "ddp"], ["cpu", "sim"], make=[Sparse, TiedToADenseLayer, SkipGram], accumulate=[1, 2])
def test_sparse_gradients_train_as_in_one_process(job, make, accumulate):
    job.assert_trains_as_alone(make, plain_sgd, accumulate=accumulate)


@on_ranks(2, ["single", "ddp"], ["cpu", "sim"])
def test_they_are_clipped_and_zeroed_as_dense_ones_would_be(job):
    def dense():
        model = Sparse()
        model.table.sparse = False
        return model

    model, opt = job.start(Sparse, plain_sgd, max_grad_norm=0.05)
    for step in range(3):
        model(**job.batch(model, step)).backward()
        opt.step()
        opt.zero_grad(set_to_none=False)
    job.assert_weights(model, train_alone(dense, job.size, plain_sgd, max_grad_norm=0.05))


@on_ranks(2, ["ddp"], ["cpu", "sim"])
def test_they_stay_sparse_for_an_optimizer_that_needs_it(job):
    job.assert_trains_as_alone(SkipGram, lambda model: torch.optim.SparseAdam(model.parameters(), 0.01, eps=1e-3))


@on_ranks(2, ["ddp"], ["cpu", "sim"], make=[SometimesSparse, SometimesTied])
def test_ranks_may_use_a_table_in_different_ways(job, make):
    job.assert_trains_as_alone(make, plain_sgd, find_unused=True)


class TakesTurns(SkipGram):
    def forward(self, ids):
        return (self.words if ids[0, 0] % 2 else self.contexts)(ids).square().mean()


@on_ranks(2, ["ddp"], ["cpu", "sim"])
def test_ranks_may_use_different_tables_of_a_model_that_has_nothing_else(job):
    model, opt = job.start(TakesTurns, plain_sgd, find_unused=True)
    job.run(model, opt, range(6))
    job.assert_weights(model, train_alone(TakesTurns, job.size, plain_sgd, steps=6))


class LooksUpByHand(Net):
    def __init__(self):
        super().__init__()
        self.table, self.sparse = nn.Parameter(torch.randn(2, WIDTH)), True

    def features(self, x):
        return self.encode(x + nn.functional.embedding((x[:, 0] > 0).long(), self.table, sparse=self.sparse))


def looks_up_densely():
    model = LooksUpByHand()
    model.sparse = False
    return model


@on_ranks(2, ALL[1:], ["cpu"], fresh=True)
def test_a_sparse_gradient_that_no_module_announced_is_refused(job):
    job.assert_trains_as_alone(looks_up_densely)
    with refusal("model.table got a sparse gradient", "Leave out sparse=True"):
        job.run(*job.start(LooksUpByHand, plain_sgd))


@on_ranks(2, ALL[2:], ["cpu"])
def test_the_sharding_engines_refuse_them(job):
    with refusal("model.table.weight has sparse gradients", "engine='ddp'"):
        job.start(Sparse)
