"""Makes accelerate's loaders give the ranks of a batch group the same batches."""

import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler, get_sampler
from accelerate.utils import slice_tensors
from torch.nn import functional

from shardwright.distributed.batch_groups import share_streams
from shardwright.distributed.mesh import Mesh
from shardwright.integrations.accelerate.state import StateAmong

IGNORED_LABEL = -100


@dataclass(frozen=True)
class _GroupSlice:
    """A dispatcher's `slice_fn`. It asks for the rows at its rank in the job, and gets those of its batch group."""

    inner: Callable[..., Any]
    mesh: Mesh

    def __call__(self, batch: Any, rows: slice, **_: Any) -> Any:
        data, size = self.mesh.data, rows.stop - rows.start
        if rows.start:
            rows = slice(data.rank * size, (data.rank + 1) * size)
        return self.inner(batch, rows, process_index=data.rank, num_processes=data.size)


def dispatch_to_groups(slice_fn: Callable[..., Any] | None, mesh: Mesh) -> _GroupSlice:
    """Returns the `slice_fn` with which a dispatcher, in which rank 0 reads for all, serves batch groups."""
    _teach_dispatchers()
    return _GroupSlice(slice_fn or slice_tensors, mesh)


@functools.cache
def _teach_dispatchers() -> None:
    """Changes the class, since `skip_first_batches` builds a new dispatcher. One without our `slice_fn` is spared."""
    construct, iterate = DataLoaderDispatcher.__init__, DataLoaderDispatcher.__iter__

    @functools.wraps(construct)
    def construct_for_groups(loader: Any, *args: Any, **kwargs: Any) -> None:
        construct(loader, *args, **kwargs)
        if isinstance(loader.slice_fn, _GroupSlice):
            loader.state = StateAmong(loader.slice_fn.mesh.data)
            loader.state.process_index = loader.slice_fn.mesh.job.rank  # one rank reads, and not its whole group

    @functools.wraps(iterate)
    def iterate_in_groups(loader: Any) -> Iterator[Any]:
        if isinstance(loader.slice_fn, _GroupSlice):
            return _with_shared_streams(iterate(loader), loader.slice_fn.mesh)
        return iterate(loader)

    DataLoaderDispatcher.__init__, DataLoaderDispatcher.__iter__ = construct_for_groups, iterate_in_groups


def _with_shared_streams(batches: Iterator[Any], mesh: Mesh) -> Iterator[Any]:
    """Rank 0 may have drawn random numbers as it read, which the rest of its group has not."""
    for batch in batches:
        share_streams(mesh, "a dispatched batch")
        yield batch


def share_generator(loader: Any, rng_types: list[Any]) -> None:
    """Has all ranks shuffle as rank 0 does. accelerate does not see to that where one group reads all the data."""
    if not isinstance(loader, DataLoaderShard) or loader.synchronized_generator or "generator" not in rng_types:
        return
    sampler = get_sampler(loader)
    if getattr(sampler, "generator", None) is not None and not isinstance(sampler, SeedableRandomSampler):
        loader.synchronized_generator, loader.rng_types = sampler.generator, list(rng_types)


def add_shift_labels(loader: Any) -> None:
    """With `sp_size`, accelerate's batches have `shift_labels`, by which scripts count their tokens."""
    base = loader.base_dataloader
    base.collate_fn = functools.partial(_with_shift_labels, base.collate_fn)


def _with_shift_labels(collate: Callable[[Any], Any], samples: Any) -> Mapping[str, Any]:
    batch = collate(samples)
    if isinstance(batch, MutableMapping) and "labels" in batch and "shift_labels" not in batch:
        batch["shift_labels"] = functional.pad(batch["labels"][..., 1:], (0, 1), value=IGNORED_LABEL)
    return batch
