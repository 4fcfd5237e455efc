"""`gather(grad=True)` trains two towers against every rank's negatives as one process does."""

import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import shardwright as sw
from harness import ALL, on_ranks, refusal, sgd

PAIRS = torch.randn(8, 6, 2, 4, generator=torch.Generator().manual_seed(0))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.images, self.texts = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))

    def forward(self, pairs):
        return self.images(pairs[:, 0]), self.texts(pairs[:, 1])


def contrast(images, texts, first=0):
    return F.cross_entropy(images @ texts.T, torch.arange(first, first + len(images), device=images.device))


def share(job, pairs, cut=3):
    """Returns this rank's pairs, and the index of the first."""
    return (pairs, 0) if job.size == 1 else (pairs[cut:], cut) if job.rank else (pairs[:cut], 0)


def whole_loss(job, model, pairs):
    """Rows are uneven, and lie in a nested value beside a scalar, integers and a tensor that no loss uses."""
    images, texts = model(share(job, pairs, cut=4)[0])
    value = {"pair": [images, texts], "size": texts.square().sum(), "spare": images * 2, "ids": torch.arange(2)}
    joined = sw.gather(value, grad=True)
    sw.backward(contrast(*joined["pair"]) + joined["size"].sum() / 100)


def own_rows(job, model, pairs):
    mine, first = share(job, pairs, cut=2)
    images, texts = model(mine)
    sw.backward(contrast(images, sw.gather(texts, grad=True), first), weight=len(mine))


def rank_0_alone_uses_it(job, model, pairs):
    images, texts = model(share(job, pairs)[0])
    joined = [sw.gather(each, grad=True) for each in (images, texts)]
    loss = contrast(*joined) * job.size if job.rank == 0 else 0
    del joined
    (loss + texts.square().sum() * job.size / 100).backward()


def rank_1_has_no_weight(job, model, pairs):
    joined = sw.gather(model(share(job, pairs)[0]), grad=True)
    sw.backward(contrast(*joined), weight=int(job.rank == 0))


def alone(job, batches, penalties, accumulate=1):
    model = job.build_alone(Towers)
    opt = sgd(model)
    for number, (pairs, penalty) in enumerate(zip(batches, penalties, strict=True), 1):
        images, texts = model(pairs)
        ((contrast(images, texts) + penalty * texts.square().sum()) / accumulate).backward()
        if number % accumulate == 0:
            opt.step()
            opt.zero_grad()
    return model


@on_ranks(2, ALL, ["cpu", "sim"])
def test_every_way_to_write_the_loss_trains_as_in_one_process(job):
    model, opt = job.start(Towers, accumulate=2)
    ways = [way for way in (whole_loss, own_rows, rank_0_alone_uses_it, rank_1_has_no_weight) for _ in range(2)]
    for way, pairs in zip(ways, PAIRS, strict=True):
        way(job, model, pairs)
        opt.step()
        opt.zero_grad()
    job.assert_weights(model, alone(job, PAIRS, [0.01, 0.01, 0, 0] * 2, accumulate=2))


@on_ranks(2, ["ddp", "fsdp", "zero2"], precision=["bf16", "fp16"])
def test_under_mixed_precision(job, precision):
    model, opt = job.start(Towers, precision=precision)
    while opt.steps < 2:  # fp16 skips steps until its scale is small enough
        images, texts = model(share(job, PAIRS[opt.steps])[0])
        joined = sw.gather((images, texts.to(torch.float16 if precision == "fp16" else torch.bfloat16)), grad=True)
        sw.backward(contrast(joined[0], joined[1].float()))
        opt.step()
        opt.zero_grad()
    job.assert_weights(model, alone(job, PAIRS[:2], [0, 0]), 3e-3)


@pytest.mark.slow
@on_ranks(3, ["ddp", "fsdp", "zero3"], ["cpu"])
def test_padding_is_no_negative_even_where_it_is_all_that_a_rank_has(job):
    samples = PAIRS.flatten(0, 1)[:8]
    model, opt = job.start(Towers)
    loader, ranges = job.prepare(DataLoader(list(enumerate(samples)), batch_size=2)), []
    for numbers, pairs in loader:
        numbers, towers = sw.gather((numbers, model(pairs)), loader=loader, grad=True)
        contrast(*towers).backward()
        opt.step()
        opt.zero_grad()
        ranges.append(sorted(numbers.tolist()))
    assert ranges == [list(range(6)), [6, 7]]
    job.assert_weights(model, alone(job, samples.split(6), [0, 0]))


@on_ranks(2, ["ddp"], ["cpu"])
def test_graphs_may_be_kept_dropped_or_differentiated_twice(job):
    sw.world("cpu")
    x = torch.tensor([1.0 + job.rank], requires_grad=True)
    first, second = sw.gather(x * 2, grad=True), sw.gather(x if job.rank else x.detach(), grad=True)
    first.sum().backward(retain_graph=True)
    (first.sum() if job.rank else x.sum()).backward()
    second.sum().backward()
    assert x.grad == (4 + 2 + 2 if job.rank else 4 + 2 + 1)

    (slope,) = torch.autograd.grad(sw.gather(x, grad=True).prod(), x, create_graph=True)
    assert slope == (2 if job.rank else 4)
    assert torch.autograd.grad(slope * (1 + job.rank), x)[0] == (2 if job.rank else 4)

    saved = []
    for _ in range(3):
        factor = torch.ones(1)
        sw.gather(x * factor, grad=True)
        saved.append(weakref.ref(factor))
    gc.collect()
    assert [each() is None for each in saved] == [True, True, False]
    x.sum().backward()


@on_ranks(2, ["single", "ddp"], ["cpu"], fresh=True)
def test_cutting_a_graph_warns_once_and_bad_arguments_are_refused(job):
    sw.world("cpu")
    rows = torch.ones(2, 3, requires_grad=True) * 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quiet = [sw.gather(rows, grad=False), sw.gather(rows.sum()), sw.gather(rows.detach())]
        with torch.no_grad():
            quiet += [sw.gather(rows), sw.gather(rows, grad=True)]
        assert not caught and not any(each.requires_grad for each in quiet)
        assert not any(sw.gather({"texts": rows})["texts"].requires_grad for _ in range(2))
    assert [("value['texts']" in str(w.message), w.filename) for w in caught] == [(True, __file__)] * (job.rank == 0)
    with refusal("grad='yes'"):
        sw.gather(rows, grad="yes")
    if job.size > 1:
        with refusal("only one of ranks 0 and 1"):
            sw.gather(rows, grad=job.rank == 0)
