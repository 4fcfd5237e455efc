"""Each step's global batch is the next run of one order that all ranks share."""

import collections
import random

import pytest
import torch
from torch.utils import data

import shardwright as sw
from harness import on_ranks, refusal


class Stream(data.IterableDataset):
    def __init__(self, count, start=0):
        self.count, self.start = count, start

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(
            range(self.start, self.start + self.count)[
                worker.id if worker else 0 :: worker.num_workers if worker else 1
            ]
        )


class Counted(data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Augmented(Counted):
    def __getitem__(self, index):
        return index + random.random() / 2


class Buckets:
    def __iter__(self):
        return iter(random.sample([[0], [1, 2, 3], [4, 5], [6], [7, 8, 9, 10]], 5))

    def __len__(self):
        return 5


def stateful(*args, **kwargs):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **kwargs)


LOADERS = {
    "shuffled": lambda: data.DataLoader(range(11), 2, shuffle=True),
    "own generator": lambda: data.DataLoader(
        range(11), 2, shuffle=True, generator=torch.Generator().manual_seed(random.randrange(99))
    ),
    "workers": lambda: data.DataLoader(range(11), 2, shuffle=True, num_workers=2, persistent_workers=True),
    "distributed sampler": lambda: data.DataLoader(range(11), 2, sampler=data.DistributedSampler(range(11))),
    "batch sampler": lambda: data.DataLoader(range(11), batch_sampler=Buckets()),
    "stream": lambda: data.DataLoader(Stream(11), 2),
    "stream with workers": lambda: data.DataLoader(Stream(11), 2, num_workers=2),
    "stateful": lambda: stateful(range(11), 2, shuffle=True),
    "stateful stream": lambda: stateful(Stream(11), 2),
}


def epoch_of(loader):
    return [sw.gather(batch, loader=loader).tolist() for batch in loader]


@on_ranks(3, devices=["cpu"], kind=list(LOADERS))
def test_every_sample_comes_once_an_epoch_and_a_resume_goes_on_with_the_same_batches(job, kind):
    sw.world("cpu")
    sw.seed(job.rank)
    loader, seen = job.prepare(LOADERS[kind]()), []
    for batch in loader:
        seen.append(sw.gather(batch, loader=loader).tolist())
        if len(seen) == 1:
            sw.save(job.folder, loader)
    later = [epoch_of(loader), epoch_of(loader)]
    assert all(sorted(row for batch in epoch for row in batch) == list(range(11)) for epoch in (seen, *later))
    assert "stream" in kind or (len(seen) == len(loader) and seen != later[0] != later[1])
    assert loader.epoch == 3
    sw.seed(7)
    loader = job.prepare(LOADERS[kind]())
    sw.load(job.folder, loader)
    assert [epoch_of(loader), epoch_of(loader)] == [seen[1:], later[0]]


@on_ranks(2, devices=["cpu"], drop_last=[False, True])
def test_the_order_is_that_of_one_process_with_the_global_batch(job, drop_last):
    torch.manual_seed(0)
    plain = data.DataLoader(range(11), 4, shuffle=True, drop_last=drop_last)
    expected = [[batch.tolist() for batch in plain] for _ in range(2)]
    sw.seed(0)
    loader = job.prepare(data.DataLoader(range(11), 2, shuffle=True, drop_last=drop_last))
    assert [epoch_of(loader), epoch_of(loader)] == expected


@on_ranks(2, devices=["cpu"], streamed=[False, True])
def test_data_that_shards_itself_may_end_unevenly(job, streamed):
    count, start = 3 + 4 * job.rank, 100 * job.rank
    loader = job.prepare(
        data.DataLoader(Stream(count, start) if streamed else range(start, start + count), 2), shard_data=False
    )
    assert epoch_of(loader) == [[0, 1, 100, 101], [2, 102, 103], [104, 105], [106]]


@on_ranks(2, devices=["cpu"])
def test_a_resume_loads_no_skipped_sample_and_may_change_the_batch_size(job):
    loader = job.prepare(data.DataLoader(Counted(), 2))
    for number, _ in enumerate(loader):
        if number == 2:
            sw.save(job.folder, loader)
    loader = job.prepare(data.DataLoader(Counted(), 5))
    sw.load(job.folder, loader)
    assert epoch_of(loader) == [list(range(12, 22))] and min(loader.dataset.loaded) >= 12
    with refusal("dataset length was 22 and is 9"):
        sw.load(job.folder, job.prepare(data.DataLoader(range(9), 2)))


@on_ranks(2, devices=["cpu"])
def test_augmentations_in_workers_are_the_same_after_a_resume(job):
    loader, seen = job.prepare(data.DataLoader(Augmented(), 2, num_workers=2)), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 3:
            sw.save(job.folder, loader)
    loader = job.prepare(data.DataLoader(Augmented(), 2, num_workers=2))
    sw.load(job.folder, loader)
    assert [batch.tolist() for batch in loader] == seen[3:]


Batch = collections.namedtuple("Batch", "inner names")


class Tagging(data.DataLoader):
    def __iter__(self):
        return ({"tagged": batch} for batch in super().__iter__())


@on_ranks(2)
def test_subclasses_and_collators_are_kept_and_batches_of_any_nesting_arrive_on_the_device(job):
    loader = job.prepare(
        Tagging(range(4), 2, collate_fn=lambda rows: Batch([{"x": torch.tensor(rows)}], list(map(str, rows))))
    )
    (batch,) = loader
    assert isinstance(loader, Tagging)
    assert batch["tagged"].inner[0]["x"].device == job.device
    assert batch["tagged"].names == [str(2 * job.rank), str(2 * job.rank + 1)]
