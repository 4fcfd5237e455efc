"""The private names behind TRL's `precompute_ref_log_probs`. Only `check` imports TRL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shardwright._compat.probes import names_used_by, require, require_attributes

# The preference trainers run the model in this method, from their constructor. It takes the dataset first.
PRECOMPUTE_REFERENCE = "_precompute_ref_logps"


@contextmanager
def cache_files(dataset: Any, choose: Callable[[str], str]) -> Iterator[None]:
    """Inside the block, the dataset caches in the file `choose(path)` where it would have used `path`."""
    dataset._get_cache_file_path = lambda key: choose(type(dataset)._get_cache_file_path(dataset, key))
    try:
        yield
    finally:
        del dataset._get_cache_file_path


def check() -> None:
    from datasets import Dataset
    from trl import DPOTrainer

    require_attributes(DPOTrainer, PRECOMPUTE_REFERENCE)
    require_attributes(Dataset, "_get_cache_file_path")
    names = names_used_by(getattr(DPOTrainer, PRECOMPUTE_REFERENCE))
    require("_get_cache_file_path" in names, "TRL keeps the reference's log-probabilities in a dataset's cache file")
