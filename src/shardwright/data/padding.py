"""Finds the rows of a batch that are not padding, for `gather(loader=)`, also if the collator has dropped samples."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch

from shardwright.data.iteration import Iteration
from shardwright.data.sources import Source
from shardwright.distributed import rng
from shardwright.errors import ShardwrightError

_DEEPEST = 6  # a batch may hold objects that refer to each other


def is_sized(thing: Any) -> bool:
    try:
        return len(thing) >= 0
    except TypeError:
        return False


def without_padding(leaves: dict[str, Any], iterations: list[Iteration], source: Source) -> dict[str, Any]:
    """Cuts each leaf to its real rows. `iterations` are those whose current batch the leaves may come from.

    Returns no leaves for an empty batch whose value is only a placeholder, such as `None`.
    """
    if all(rows is None or (isinstance(rows, list) and not rows) for rows in leaves.values()) and _is_empty(
        iterations[0].batch
    ):
        return {}
    real: dict[int, int] = {}  # by the number of rows
    cut = {}
    for path, rows in leaves.items():
        count = len(rows) if is_sized(rows) else None
        fitting = [iteration for iteration in iterations if count is not None and _fits(count, iteration, source)]
        if count is None or not fitting:
            raise ShardwrightError(
                f"gather(loader=): {path} has {count or 'no'} rows, not one for each sample of the current batch.",
                "Gather per-sample values (reduction='none') batch by batch, or use sw.mean().",
            )
        if count not in real:
            answers = {_real_rows(count, iteration, source) for iteration in fitting}
            if len(answers) > 1:
                raise ShardwrightError(
                    "gather(loader=) cannot tell the loop's batch from the one that was taken inside the loop.",
                    "Take the inner batch in a `for` loop and gather it there, or from a second loader.",
                )
            real[count] = answers.pop()
        cut[path] = rows[: real[count]]
    return cut


def _fits(count: int, iteration: Iteration, source: Source) -> bool:
    assert iteration.local is not None
    if not source.counts_samples or count == len(iteration.local.items):
        return True
    if count == 0:
        return _is_empty(iteration.batch)
    return count < len(iteration.local.items) and count in _lengths(iteration.batch).values()


def _real_rows(count: int, iteration: Iteration, source: Source) -> int:
    local = iteration.local
    assert local is not None
    if not local.real or not count:
        return 0
    if local.real == len(local.items):
        return count
    if count == len(local.items):
        return local.real
    # Samples were dropped from a padded batch. Collating each side alone shows from which.
    real, padding = (
        _lengths_alone(items, iteration, source) for items in (local.items[: local.real], local.items[local.real :])
    )
    fields = [field for field, length in _lengths(iteration.batch).items() if length == count]
    answers = {real.get(field, 0) for field in fields if real.get(field, 0) + padding.get(field, 0) == count}
    if len(answers) != 1:
        raise ShardwrightError(
            "gather(loader=) cannot find the padding: the collator dropped samples from the last batch, "
            "and others when it was given them again.",
            "Drop a sample by its own content alone, or gather without loader= and remove the repeats by an id.",
        )
    return answers.pop()


def _lengths_alone(items: list[Any], iteration: Iteration, source: Source) -> dict[str, int]:
    random = rng.capture()
    try:
        with suppress(Exception):  # most collators fail when nothing is left; the caller checks the sum
            return _lengths(source.collate(items, iteration))
        return {}
    finally:
        rng.restore(random)


def _lengths(value: Any, path: str = "", depth: int = 0) -> dict[str, int]:
    """Returns the length of each field of a batch that may have a row a sample: arrays and lists."""
    if isinstance(value, (torch.Tensor, numpy.ndarray)):
        return {path: len(value)} if value.ndim else {}
    found: dict[str, int] = {}
    if isinstance(value, (list, tuple)):
        found[path], children = len(value), dict(enumerate(value))
    else:
        children = dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    if depth < _DEEPEST:
        for key, child in children.items():
            found |= _lengths(child, f"{path}/{key}", depth + 1)
    return found


def _is_empty(batch: Any) -> bool:
    if isinstance(batch, (list, tuple)) and all(field is None for field in batch):
        return True
    lengths = _lengths(batch).values()
    return not lengths or 0 in lengths
