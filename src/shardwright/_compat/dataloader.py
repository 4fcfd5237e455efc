"""The internals of torch's `DataLoader` and torchdata's `StatefulDataLoader` that a prepared loader relies on."""

import copy
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data._utils.pin_memory import pin_memory

from shardwright._compat.probes import require

_STATEFUL = "StatefulDataLoader"  # by name, since torchdata is optional and slow to import


def set_fields(loader: DataLoader[Any], **changes: Any) -> None:
    """Sets attributes, also those such as `dataset` and `sampler` that a built loader refuses to have set."""
    vars(loader).update(changes)


def copy_loader(loader: DataLoader[Any], **changes: Any) -> Any:
    """Returns a copy of the same class with other attributes. It shares no persistent workers with the original."""
    copied = copy.copy(loader)
    set_fields(copied, **changes, _iterator=None)
    return copied


def draw_base_seed(loader: DataLoader[Any]) -> int:
    """Makes the one random draw that `iter(loader)` makes before its sampler draws."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator))


def for_all_ranks(sampler: Any) -> Any:
    """Returns a copy of a `DistributedSampler` that yields all ranks' indices, interleaved and without padding."""
    copied = copy.copy(sampler)
    copied.num_replicas, copied.rank, copied.drop_last = 1, 0, True
    copied.num_samples = copied.total_size = min(len(sampler.dataset), sampler.total_size)
    return copied


def pin_batch(batch: Any) -> Any:
    """Pins a batch as a loader with `pin_memory=True` does."""
    return pin_memory(batch)


def is_stateful(loader: DataLoader[Any]) -> bool:
    return any(kind.__name__ == _STATEFUL for kind in type(loader).__mro__)


def has_stateful_iter(loader: DataLoader[Any]) -> bool:
    """Whether the loader's `__iter__` is torchdata's."""
    return type(loader).__iter__.__qualname__.startswith(f"{_STATEFUL}.")


def has_custom_iter(loader: DataLoader[Any]) -> bool:
    """Whether the loader's `__iter__` is neither torch's nor torchdata's."""
    return not (type(loader).__iter__.__qualname__.startswith("DataLoader.") or has_stateful_iter(loader))


def check() -> None:
    items: Any = range(4)
    loader = DataLoader(items, 2, collate_fn=list, generator=torch.Generator("cpu").manual_seed(0))
    require("_iterator" in vars(loader), "a DataLoader keeps its persistent workers in _iterator")
    require(not has_custom_iter(loader), "DataLoader defines __iter__ itself")
    copied = copy_loader(
        loader, dataset="abcd", batch_sampler=[[3, 0]], generator=torch.Generator("cpu").manual_seed(0)
    )
    require(list(copied) == [["d", "a"]], "a DataLoader reads its dataset and batch sampler at each iter()")
    draw_base_seed(loader)
    require(draw_base_seed(loader) == draw_base_seed(copied), "iter() of a DataLoader draws one seed")
    sampler: Any = DistributedSampler(items, num_replicas=3, rank=1, shuffle=False)
    require(list(for_all_ranks(sampler)) == list(items), "a DistributedSampler reads its rank and sizes at each iter()")
