"""What a loader must know about Hugging Face `datasets` streams, also where another dataset wraps them."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from shardwright._compat import datasets
from shardwright.distributed.batch_groups import WHEN_KNOWN, layout_of
from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError


def _streams(dataset: object, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yields the dataset itself, or the streams that it wraps, as a `ChainDataset` or a packing dataset does."""
    if datasets.is_stream(dataset):
        yield dataset
    elif isinstance(dataset, IterableDataset) and id(dataset) not in above:
        for value in getattr(dataset, "__dict__", {}).values():
            is_group = isinstance(value, (list, tuple)) and value and isinstance(value[0], IterableDataset)
            members = value if is_group else [value]
            for inner in members:
                yield from _streams(inner, (*above, id(dataset)))


def has_shuffle_buffer(dataset: object) -> bool:
    """Whether a stream buffers samples. Its `state_dict` counts those as yielded, so it cannot resume by that."""
    return any(map(datasets.has_shuffle_buffer, _streams(dataset)))


def shuffle_digest(dataset: object) -> int | None:
    """Returns a number for the seeds of `shuffle()` and `interleave_datasets()`, which without `seed=` vary."""
    states = [state for stream in _streams(dataset) for state in datasets.generator_states(stream)]
    return digest(states) % 10**9 if states else None


def is_split_among_ranks(dataset: object, mesh: Mesh) -> bool:
    """Whether `split_dataset_by_node` has given each rank a shard of its own. Every rank calls it."""
    mine = list(map(datasets.node_split, _streams(dataset)))
    if not mine or mesh.job.size == 1:
        return False
    by_rank = mesh.control.gather("prepare()", mine)
    for rank, theirs in enumerate(by_rank):
        first = rank - rank % mesh.batch.size
        if theirs != by_rank[first]:
            raise ShardwrightError(
                f"split_dataset_by_node() has given ranks {first} and {rank} different data, "
                f"but they share a batch under {layout_of(mesh)}.",
                f"Split with rank=world().data_rank and world_size=world().data_size, {WHEN_KNOWN}, "
                "or leave the split to prepare().",
            )
    if mesh.data.size == 1:
        return False
    # For each stream, the number of different shards that the ranks hold.
    counts = {len(set(splits)) for splits in zip(*by_rank, strict=False)}
    if counts not in ({1}, {mesh.data.size}):
        raise ShardwrightError(
            "split_dataset_by_node() has split the loader's data, but some of it is still the same on several ranks.",
            f"Split every stream with rank=world().data_rank and world_size={mesh.data.size}, "
            "or leave the split to prepare().",
        )
    return counts == {mesh.data.size}


def with_own_position(dataset: Any) -> Any:
    """Returns a copy of a stream for one iteration to read. Any other dataset is returned as it is."""
    return datasets.copy_stream(dataset) if datasets.is_stream(dataset) else dataset
