"""Canaries for what we rely on in the streams of `datasets`."""

import pytest

from shardwright._compat import datasets as compat


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def stream(datasets):
    return datasets.Dataset.from_dict({"n": list(range(8))}).to_iterable_dataset(2)


def test_the_check_passes(datasets):
    compat.check()


def test_a_shuffle_is_found_below_every_kind_of_stage(datasets, stream):
    stages = [
        lambda below: below.map(dict),
        lambda below: below.filter(bool),
        lambda below: below.skip(1).take(4).repeat(2),
        lambda below: below.select_columns("n").with_format("torch"),
        lambda below: datasets.concatenate_datasets([stream, below]),
        lambda below: datasets.interleave_datasets([stream, below]),
    ]
    for stage in stages:
        assert compat.has_shuffle_buffer(stage(stream.shuffle(seed=0))) and not compat.has_shuffle_buffer(stage(stream))


def test_the_generators_follow_the_seeds(datasets, stream):
    def interleaved(seed):
        return datasets.interleave_datasets([stream, stream], [0.5, 0.5], seed=seed)

    for make in (interleaved, lambda seed: stream.shuffle(seed=seed)):
        first, again, other = (compat.generator_states(make(seed)) for seed in (0, 0, 1))
        assert first == again != other


def test_a_split_is_seen_after_a_map(stream):
    split = pytest.importorskip("datasets.distributed").split_dataset_by_node(stream, 1, 2)
    assert (compat.node_split(stream), compat.node_split(split.map(dict))) == ((0, 1), (1, 2))


def test_copies_are_read_without_moving_each_other(stream):
    stream = stream.map(dict)
    first, second = compat.copy_stream(stream), compat.copy_stream(stream)
    rows = iter(first)
    next(rows)
    assert len(list(second)) == 8
    next(rows)
    resumed = compat.copy_stream(stream)
    resumed.load_state_dict(first.state_dict())
    assert [row["n"] for row in resumed] == list(range(2, 8))
