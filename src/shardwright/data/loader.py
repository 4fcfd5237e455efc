"""The prepared loader: a copy of the user's that yields this rank's share, on its device, and knows its position."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from shardwright.data import hf_streams
from shardwright.data.iterator import LoaderIterator
from shardwright.data.padding import is_sized, without_padding
from shardwright.data.state import LoaderState
from shardwright.data.steps import models_stepped_by
from shardwright.distributed.batch_groups import layout_of
from shardwright.distributed.mesh import Mesh
from shardwright.engines.base import Engine
from shardwright.engines.boundary import engine_of
from shardwright.errors import ShardwrightError
from shardwright.step.iterations import note_prepared
from shardwright.subclassing import prepared_class


class PreparedLoader:
    """What `prepare` adds to the class of a `DataLoader`. It is also the `PaddedLoader` that `gather` takes."""

    _loader_state: LoaderState

    def __iter__(self) -> Iterator[Any]:
        self._loader_state.warn_of_another_layout()
        self._loader_state.source.follow_edits(self)
        return LoaderIterator(self._loader_state, cast(DataLoader[Any], self))

    def __len__(self) -> int:
        self._loader_state.source.follow_edits(self)
        return self._loader_state.source.length()

    @property
    def epoch(self) -> int:
        """Counts the loader's epochs. Peeks and evaluations on a training loader are none.

        Returns:
            The number of the epoch that is running or comes next, from 0.

        Example:
            for epoch in range(loader.epoch, 10): ...
        """
        self._loader_state.epochs.note_micro_steps()
        return self._loader_state.epochs.epoch

    def state_dict(self) -> dict[str, Any]:
        """Captures the epoch, the position in it and the random state of the order. `sw.save` calls it.

        Returns:
            A dict for `load_state_dict`. Its position is just after the last batch that the loader yielded.

        Example:
            state = loader.state_dict()
        """
        return self._loader_state.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on where the state was captured. `sw.load` calls it.

        A position inside an epoch is refused if it would mean other samples now, as with another dataset length.

        Args:
            state: What `state_dict` returned.

        Returns:
            None.

        Example:
            loader.load_state_dict(state)
        """
        self._loader_state.load_state_dict(state)

    def _data_mesh(self) -> Mesh:
        return self._loader_state.mesh

    def _batch_number(self) -> int:
        return self._loader_state.current_iterations()[0].yielded

    def _without_padding(self, leaves: dict[str, Any]) -> dict[str, Any]:
        return without_padding(leaves, self._loader_state.current_iterations(), self._loader_state.source)


def prepare_loader(
    loader: DataLoader[Any], mesh: Mesh, shard: bool, trains: bool = False, earlier: Sequence[PreparedLoader] = ()
) -> Any:
    """Returns a prepared copy of the loader.

    `trains` says that an optimizer comes with it, so that an evaluation before any step is no epoch. `earlier` are the
    loaders before it in the same call.
    """
    if isinstance(loader, PreparedLoader):
        if (before := loader._loader_state.mesh).batch.size != mesh.batch.size:
            raise ShardwrightError(
                f"this loader was prepared with {layout_of(before)}, and cannot be prepared again with "
                f"{layout_of(mesh)}, where other ranks share a batch.",
                "Pass the original DataLoader, of which prepare() made this one as a copy.",
            )
        return loader
    prepared: Any = copy.copy(loader)
    kind: Any = type(loader)
    states = [other._loader_state for other in earlier]
    vars(prepared)["_loader_state"] = LoaderState(loader, mesh, shard=shard, trains=trains, earlier=states)
    prepared.__class__ = prepared_class(PreparedLoader, kind)
    return prepared


def tie_loaders(objects: Collection[object]) -> None:
    """Ties the loaders among one call's prepared objects to its models, and to those of its optimizers."""
    models = list(_models_among(objects))
    note_prepared(models)
    for thing in objects:
        if isinstance(thing, PreparedLoader):
            thing._loader_state.epochs.tied.add(models)


def _models_among(objects: Iterable[object]) -> Iterator[Engine]:
    for thing in objects:
        if isinstance(thing, Optimizer):
            yield from models_stepped_by(thing)
        elif isinstance(thing, nn.Module) and (engine := engine_of(thing)):
            yield engine


def loader_facts(loader: DataLoader[Any], shard: bool) -> str:
    """Describes what must be the same on all ranks."""
    dataset: Any = loader.dataset
    if shard and (shuffle := hf_streams.shuffle_digest(dataset)) is not None:
        return f"a loader of a stream in order {shuffle} (shuffle or interleave it with the same seed= on every rank)"
    if not shard or isinstance(dataset, IterableDataset) or not is_sized(dataset):
        return "a loader"
    return f"a loader of {len(dataset)} samples with batch_size={loader.batch_size}"
