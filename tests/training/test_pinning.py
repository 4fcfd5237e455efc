"""`pin_memory=True` holds for every kind of loader."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset

import shardwright as sw
from harness import on_ranks

ROWS = [{"x": torch.tensor([float(index)])} for index in range(8)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class PinsItself:
    def __init__(self, rows):
        self.x = torch.stack([row["x"] for row in rows])

    def pin_memory(self):
        self.x = self.x.pin_memory()
        return self


class Uploads(TorchFunctionMode):
    """Notes for each copy from the host to a device whether its source was pinned."""

    def __init__(self):
        super().__init__()
        self.pinned = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.to and args[0].is_cpu and not result.is_cpu:
            self.pinned.append(args[0].is_pinned())
        return result


def stateful(*arguments, **settings):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **settings)


LOADERS = {
    "map": lambda **pin: DataLoader(ROWS, 2, **pin),
    "map with a worker": lambda **pin: DataLoader(ROWS, 2, num_workers=1, **pin),
    "batch sampler": lambda **pin: DataLoader(ROWS, batch_sampler=[[0, 1], [2, 3], [4, 5], [6, 7]], **pin),
    "stream": lambda **pin: DataLoader(Stream(), 2, **pin),
    "stream with a worker": lambda **pin: DataLoader(Stream(), 2, num_workers=1, **pin),
    "stream of batches": lambda **pin: DataLoader(Stream(), None, **pin),
    "stream of custom batches": lambda **pin: DataLoader(Stream(), 2, collate_fn=PinsItself, **pin),
    "stateful map": lambda **pin: stateful(ROWS, 2, **pin),
    "stateful stream": lambda **pin: stateful(Stream(), 2, **pin),
}


def read(loader):
    """The values of one epoch on this rank, and whether their copies came from pinned memory."""
    with Uploads() as uploads:
        batches = [batch.x if isinstance(batch, PinsItself) else batch["x"] for batch in loader]
    assert len(uploads.pinned) == len(batches)
    return torch.cat(batches).flatten(), set(uploads.pinned)


@on_ranks(2, kind=list(LOADERS))
def test_batches_leave_from_pinned_memory_exactly_if_it_was_asked_for(job, kind):
    for pin, shard in ((True, True), (True, False), (False, True)):
        values, pinned = read(job.prepare(LOADERS[kind](pin_memory=pin), shard_data=shard))
        assert pinned == {pin}
        assert sorted((sw.gather(values) if shard else values).tolist()) == list(range(8))


@on_ranks(2, kind=["map", "stream"])
def test_it_may_be_switched_on_after_prepare(job, kind):
    loader = job.prepare(LOADERS[kind]())
    assert read(loader)[1] == {False}
    loader.pin_memory = True
    assert read(loader)[1] == {True}
