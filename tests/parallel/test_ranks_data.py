"""Loaders, `gather`, random streams and checkpoints, where several ranks share a batch."""

import copy
import os
import random
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import shardwright as sw
from harness import on_ranks, refusal, sgd, train_alone

CONTEXT, TENSOR = {"context_parallel": 2}, {"tensor_parallel": 2}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Tiny(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.drop = nn.Embedding(32, 8), nn.Dropout(dropout)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 32)

    def batch(self, generator):
        return {"input_ids": torch.randint(32, (2, 6), generator=generator)}

    def forward(self, input_ids, scale=None):
        x = self.drop(self.embed(input_ids))
        for block in self.blocks:
            x = block(x)
        return self.head(x) if scale is None else self.head(x) * scale


def noisy():
    return Tiny(0.3)


def next_token(model, batch):
    logits = model(**batch)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten().to(logits.device))


def draws(device="cpu"):
    return random.random(), numpy.random.rand(), torch.rand(()).item(), torch.rand((), device=device).item()


def on_each_rank(value):
    return sw.world().control.gather("the test", value)


def assert_one_for_each_group(value, differs=True):
    values, size = on_each_rank(value), sw.world().size // sw.world().data_size
    assert values == [first for first in values[::size] for _ in range(size)]
    if differs:
        assert len(set(map(repr, values))) == sw.world().data_size


@contextmanager
def main_rank_warns(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert any(text in str(each.message) for each in caught) == sw.world().is_main


class Augmented(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


class Stream(IterableDataset):
    def __init__(self, items=range(11)):
        self.items = list(items)

    def __iter__(self):
        return iter(random.sample(self.items, len(self.items)))


def with_noise(rows):
    return torch.stack([torch.as_tensor(row) for row in rows]) + torch.rand(())


def read(loader):
    return [batch.tolist() for _ in range(2) for batch in loader]


@on_ranks(2, ["fsdp"], ["cpu"])
def test_the_layout_follows_the_model_that_trains(job):
    world = sw.world("cpu")
    assert (world.data_rank, world.data_size) == (job.rank, 2)
    early = job.prepare(DataLoader(range(8), 2))
    with refusal("does not divide"):
        job.start(Tiny, context_parallel=3)
    with refusal("this loader was prepared with neither", "the original DataLoader"):
        job.prepare(job.build(Tiny), early, **CONTEXT)
    assert world.data_size == 2

    model = job.prepare(job.build(Tiny), **CONTEXT)
    job.prepare(job.build(Tiny).requires_grad_(False))  # a teacher, after which the streams are equal again
    assert (world.data_rank, world.data_size, len(job.prepare(DataLoader(range(8), 2)))) == (0, 1, 4)
    assert_one_for_each_group(draws())
    with main_rank_warns("makes 2 different batches"):
        assert len(list(early)) == 2

    job.start(Tiny)
    assert (world.data_rank, world.data_size) == (job.rank, 2)
    _, loader = job.prepare(sgd(model), DataLoader(range(8), 2))
    assert (world.data_size, len(loader)) == (1, 4)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_the_layout_comes_from_the_launcher_before_any_prepare(job):
    config = job.folder / f"rank-{job.rank}.yaml"
    config.write_text("tensor_parallel: 2\n")
    for variables, size in [
        ({"SHARDWRIGHT_CONTEXT_PARALLEL": "2"}, 1),
        ({"SHARDWRIGHT_CONFIG": str(config)}, 1),
        ({"SHARDWRIGHT_CONFIG": str(config), "SHARDWRIGHT_TENSOR_PARALLEL": "1"}, 2),
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_CP_SIZE": "2"}, 1),
    ]:
        with mock.patch.dict(os.environ, variables):
            assert sw.world("cpu").data_size == size
            sw.seed(0)
            assert_one_for_each_group(draws())


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_group_reads_what_one_process_reads(job):
    job.start(Tiny, **CONTEXT)
    data = list(range(11))
    for make in [
        lambda: DataLoader(data, 3, shuffle=True),
        lambda: DataLoader(data, 3, sampler=DistributedSampler(data, 1, 0)),
        lambda: DataLoader(Stream(), 3),
    ]:
        sw.seed(5)
        expected = [batch.tolist() for batch in make()]
        sw.seed(5)
        assert [batch.tolist() for batch in job.prepare(make())] == expected
    for shard_data in (True, False):
        for loader in (DataLoader(Augmented(), 3, shuffle=True), DataLoader(Stream(), 3, collate_fn=with_noise)):
            torch.manual_seed(job.rank), random.seed(job.rank)
            assert_one_for_each_group(read(job.prepare(loader, shard_data=shard_data)))


class OwnSampler(DistributedSampler):
    pass


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"])
def test_two_groups_read_what_two_plain_ranks_read(job):
    job.start(Tiny, **TENSOR)
    data, share = list(range(11)), job.rank // 2
    for drop_last in (False, True):
        plain = DistributedSampler(data, 2, share, drop_last=drop_last)
        expected = []
        for epoch in range(2):
            plain.set_epoch(epoch)
            expected += [batch.tolist() for batch in DataLoader(data, 2, sampler=plain)]
        for sampler in (
            DistributedSampler(data, 2, share, drop_last=drop_last),
            OwnSampler(data, 2, share, drop_last=drop_last),
            DistributedSampler(data, drop_last=drop_last),  # by rank
        ):
            assert read(job.prepare(DataLoader(data, 2, sampler=sampler))) == expected
    with refusal("ranks 0 and 1 share a batch", "OwnSampler's rank", "data_rank"):
        job.prepare(DataLoader(data, 2, sampler=OwnSampler(data)))
    with refusal("ranks 2 and 3 share a batch", "dataset's length"):
        job.prepare(DataLoader(data[job.rank :: 4], 2), shard_data=False)

    sw.seed(0)
    for loader, shard_data in [
        (DataLoader(Augmented(), 2, shuffle=True, num_workers=1, collate_fn=with_noise), True),
        (DataLoader(Stream(range(3 + 4 * share)), 2, num_workers=1, collate_fn=with_noise), False),
    ]:
        assert_one_for_each_group(read(job.prepare(loader, shard_data=shard_data)))
    uneven = data[:3] if share else data[3:]
    for dataset, shard_data in [(data, True), (Stream(), True), (uneven, False), (Stream(uneven), False)]:
        loader = job.prepare(DataLoader(dataset, 2), shard_data=shard_data)
        assert sorted(torch.cat([sw.gather(batch, loader=loader) for batch in loader]).tolist()) == data


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"])
def test_a_datasets_stream_is_split_by_data_rank(job):
    datasets = pytest.importorskip("datasets")
    from datasets.distributed import split_dataset_by_node

    job.start(Tiny, **CONTEXT)
    stream = datasets.Dataset.from_dict({"x": range(11)}).to_iterable_dataset()
    with refusal("ranks 0 and 1 different data", "rank=world().data_rank"):
        job.prepare(DataLoader(split_dataset_by_node(stream, job.rank, 4), 2))
    for dataset in (stream.shuffle(seed=0), split_dataset_by_node(stream, job.data_rank, job.data_size)):
        loader = job.prepare(DataLoader(dataset, 2))
        assert sorted(x for batch in loader for x in sw.gather(batch["x"], loader=loader).tolist()) == list(range(11))


def contrastive(features):
    return F.cross_entropy(features @ features.T / 8, torch.arange(len(features), device=features.device))


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["sim"], mesh=[CONTEXT, TENSOR])
def test_gathered_and_weighted_losses_train_as_in_one_process(job, mesh):
    model, opt = job.start(Tiny, **mesh)
    alone, share = job.build_alone(Tiny), job.rank // 2
    alone_opt = sgd(alone)
    assert sw.gather([share]) == sw.gather(share) == [0, 1]
    assert sw.mean(float(share), weight=1 + 2 * share) == 0.75
    assert sw.gather(torch.full((1 + share,), job.rank, device=job.device)).tolist() == [0, 2, 2]
    with refusal("ranks 0 and 1 share a batch", "gather()", "data_rank"):
        sw.gather(torch.zeros(job.rank))
    with (
        main_rank_warns("keeps only the first"),
        mock.patch("shardwright.distributed.collect._warned_of_dropping", None),
    ):
        assert sw.gather(torch.tensor(job.rank)).tolist() == [0, 2]

    ids = torch.randint(32, (5, 6), generator=torch.Generator().manual_seed(0))
    mine = ids[3:] if share else ids[:3]
    for place in (job.device, "cpu"):
        contrastive(sw.gather(model(mine).mean(1).to(place), grad=True)).backward()
        opt.step(), opt.zero_grad()
        contrastive(alone(ids).mean(1)).backward()
        alone_opt.step(), alone_opt.zero_grad()
    sw.backward(next_token(model, {"input_ids": mine}), weight=len(mine))
    opt.step()
    next_token(alone, {"input_ids": ids}).backward()
    alone_opt.step()
    job.assert_weights(model, alone)


@on_ranks(2, ["fsdp"], ["sim"], mesh=[CONTEXT, TENSOR])
def test_a_group_whose_batches_or_streams_differ_is_stopped(job, mesh):
    ids = torch.arange(12).view(2, 6)
    model, opt = job.start(noisy, **mesh)
    assert_one_for_each_group(draws(job.device))
    with refusal("ranks 0 and 1 share a batch", "input_ids has other values", "data_rank"):
        model(input_ids=ids + job.rank)
    with refusal("argument 1 is int64 (2, 6) on one and int64 (2, 5) on the other"):
        model(ids[:, job.rank :])

    model, opt = job.start(noisy, **mesh)
    random.seed(job.rank), torch.manual_seed(job.rank)
    with refusal("their random streams (python, torch", "sw.seed(n)"):
        model(ids)
    sw.seed(1)
    model(ids, scale=torch.tensor(1 + 1e-6 * job.rank)).sum().backward()  # rounding, as in another model's output
    opt.zero_grad()
    job.run(model, opt, range(2), loss=next_token)
    before = sw.world().control.barriers
    job.run(model, opt, [2], loss=next_token)
    assert sw.world().control.barriers == before

    with refusal("scale has other values"), torch.no_grad():
        model.eval()(ids, scale=torch.tensor(1.0 + job.rank))
    scheduler = job.prepare(torch.optim.lr_scheduler.ReduceLROnPlateau(opt))
    scheduler.step(float(job.rank))
    assert scheduler.best == 0.5


def start_noisy(job, shard_data=True, **options):
    model = job.build(noisy)
    data = torch.randint(32, (24, 6), generator=torch.Generator().manual_seed(0))
    loader = DataLoader(data, 2, shuffle=True, collate_fn=lambda rows: torch.stack(rows).roll(random.randrange(6), 1))
    return job.prepare(model, sgd(model), loader, shard_data=shard_data, **options)


def train(model, opt, loader, steps):
    for _, batch in zip(range(steps), loader, strict=False):
        next_token(model, {"input_ids": batch}).backward()
        opt.step(), opt.zero_grad()


@on_ranks(2, ["fsdp"], ["cpu"], mesh=[CONTEXT, TENSOR])
def test_a_run_with_dropout_resumes_exactly_and_on_other_meshes(job, mesh):
    model, opt, loader = start_noisy(job, **mesh)
    for step, batch in zip(range(4), loader, strict=False):
        next_token(model, {"input_ids": batch}).backward()
        opt.step(), opt.zero_grad()
        if step == 1:
            sw.save(job.folder / "shared", model, opt, loader)
    expected = copy.deepcopy(job.weights(model))
    resumed = start_noisy(job, **mesh)
    sw.load(job.folder / "shared", *resumed)
    train(*resumed, 2)
    job.assert_weights(resumed[0], expected, 0)

    plain = start_noisy(job, engine="ddp")
    sw.load(job.folder / "shared", *plain)
    assert_one_for_each_group(draws())
    assert len(list(plain[2])) == 5  # 20 samples are left
    sw.save(job.folder / "plain", *plain)
    resumed = start_noisy(job, **mesh)
    sw.load(job.folder / "plain", *resumed)
    assert_one_for_each_group(draws())
    train(*resumed, 1)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["sim"])
def test_each_group_resumes_its_own_streams_and_data(job):
    model, opt, loader = start_noisy(job, False, **CONTEXT)
    assert_one_for_each_group(draws(job.device))
    sw.seed(3)
    assert_one_for_each_group(draws(job.device))
    batches = iter(loader)
    train(model, opt, batches, 2)
    sw.save(job.folder, model, opt, loader)
    expected = draws(job.device), [batch.tolist() for batch in batches]
    for mesh in (CONTEXT, TENSOR):
        resumed = start_noisy(job, False, **mesh)
        sw.load(job.folder, *resumed)
        assert (draws(job.device), [batch.tolist() for batch in resumed[2]]) == expected
    resumed = start_noisy(job, False)
    with refusal("number of ranks that shard their own data was 2 and is 4"):
        sw.load(job.folder, *resumed)
    sw.load(job.folder, *resumed[:2])
    assert_one_for_each_group(draws(job.device))


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"])
def test_data_parallelism_and_hybrid_sharding_train_beside_shared_batches(job):
    for mesh in (CONTEXT, CONTEXT | {"shard_size": 2}, CONTEXT | {"shard_size": 1}, TENSOR | {"shard_size": 1}):
        job.assert_trains_as_alone(Tiny, loss=next_token, accumulate=2, max_grad_norm=0.3, **mesh)
        assert job.data_size == 2
    model, opt = job.start(Tiny, shard_size=2, **CONTEXT)
    job.run(model, opt, [0], loss=next_token)
    sw.save(job.folder, model, opt)
    model, opt = job.start(Tiny, **TENSOR)
    sw.load(job.folder, model, opt)
    job.run(model, opt, [1, 2], loss=next_token)
    job.assert_weights(model, train_alone(Tiny, 2, loss=next_token))
