"""Canaries for what we rely on in torch's and torchdata's loaders."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from shardwright._compat import dataloader


class Looping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_the_check_passes_and_draws_nothing():
    before = torch.get_rng_state()
    dataloader.check()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loader_draws_one_seed_before_its_sampler_draws():
    loader = DataLoader(range(16), 16, shuffle=True, collate_fn=list)
    torch.manual_seed(0)
    (expected,) = loader
    torch.manual_seed(0)
    dataloader.draw_base_seed(loader)
    assert list(RandomSampler(range(16))) == expected


def test_a_copy_does_not_use_the_originals_persistent_workers():
    loader = DataLoader("ab", 2, collate_fn=list, num_workers=1, persistent_workers=True)
    assert list(loader) == [["a", "b"]]
    assert list(dataloader.copy_loader(loader, dataset="cd")) == [["c", "d"]]
    assert list(loader) == [["a", "b"]]


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_order_for_all_ranks_interleaves_theirs(drop_last):
    samplers = [DistributedSampler(range(11), 3, rank, drop_last=drop_last) for rank in range(3)]
    for sampler in samplers:
        sampler.set_epoch(2)
    interleaved = [index for step in zip(*samplers, strict=True) for index in step]
    assert list(dataloader.for_all_ranks(samplers[1])) == interleaved[:11]


def test_pinning_reaches_the_objects_inside_a_batch():
    class Field:
        def pin_memory(self):
            return "pinned"

    assert dataloader.pin_batch({"x": [Field()], "name": "a"}) == {"x": ["pinned"], "name": "a"}


def test_the_kinds_of_loader_are_told_apart():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    questions = dataloader.is_stateful, dataloader.has_stateful_iter, dataloader.has_custom_iter
    answers = [[ask(kind(range(2))) for ask in questions] for kind in (DataLoader, stateful, Looping)]
    assert answers == [[False, False, False], [True, True, False], [False, False, True]]


def test_a_copy_of_a_stateful_loader_has_a_position_of_its_own():
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(range(4), 2, collate_fn=list)
    next(iter(loader))
    fresh = type(loader)(range(4), 2, collate_fn=list)
    fresh.load_state_dict(dataloader.copy_loader(loader).state_dict())
    assert list(fresh) == [[0, 1], [2, 3]]
