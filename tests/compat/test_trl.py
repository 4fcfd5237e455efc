"""A dataset asks `_get_cache_file_path` where to cache, as TRL does for the reference's log-probabilities."""

import pytest

from shardwright._compat.trl import cache_files


def test_a_datasets_cache_file_can_be_chosen_for_a_while():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": [1]})
    with cache_files(dataset, lambda path: f"{path}.shared"):
        assert dataset._get_cache_file_path("key").endswith(".arrow.shared")
    assert dataset._get_cache_file_path("key").endswith(".arrow")
