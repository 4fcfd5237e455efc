"""Values from all ranks, for metrics, logs and losses.

A *leaf* is a part of a gathered value that is joined as one, and its *path* says where in the value it lies.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist

from shardwright.distributed.batch_groups import WHEN_KNOWN, data_mesh, job_mesh, layout_of
from shardwright.distributed.gather_grad import GatheredRows, connect
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import World, current_world
from shardwright.errors import ShardwrightError
from shardwright.log import warn
from shardwright.nested import is_dtensor, raw_bytes, rebuild_mapping, rebuild_sequence, tensors_in


class PaddedLoader(Protocol):
    """What `gather` asks of a prepared loader. The underscores keep the names apart from those of the user's class."""

    def _data_mesh(self) -> Mesh:
        """Returns the mesh that its batches are split by."""

    def _batch_number(self) -> int:
        """Returns the number, from 1, of the batch that the script is working on."""

    def _without_padding(self, leaves: dict[str, Any]) -> dict[str, Any]:
        """Cuts each leaf to that batch's real rows. It returns no leaves for the placeholder of an empty batch."""


_warned: World | None = None  # the job that has been told of a cut graph
_warned_of_dropping: World | None = None  # and of values that differ inside a batch group


def mean(value: Any, weight: float | torch.Tensor | None = None) -> Any:
    """Averages a value over the ranks. Every rank calls it.

    Args:
        value: A number, a tensor or a dict of them. A tensor is averaged element by element.
        weight: This rank's weight in the average, such as its number of samples. With 0, even a NaN adds nothing.

    Returns:
        The mean, on every rank: a float for a number, and for a tensor a detached one of float32 or wider.

    Example:
        loss = sw.mean(output.loss, weight=len(batch["labels"]))
    """
    if isinstance(value, Mapping):
        return {key: mean(item, weight) for key, item in value.items()}
    world = current_world()
    is_tensor = isinstance(value, torch.Tensor)
    if is_tensor:
        tensor = (value.full_tensor() if is_dtensor(value) else value).detach()
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    else:
        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
    share = torch.as_tensor(1.0 if weight is None else weight).detach().to(tensor).reshape(())
    # A rank with no samples has a NaN mean and no weight.
    message = torch.cat([torch.where(share == 0, 0, tensor * share).flatten(), share[None]])
    if world.size > 1:  # every batch group has as many ranks, so this is the mean over the groups too
        if message.is_cpu:
            world.control.barrier("mean()")
        dist.all_reduce(message, group=world.control.group if message.is_cpu else world.group)
    result = (message[:-1] / message[-1]).view(tensor.shape)
    return result if is_tensor else result.tolist()


def gather(value: Any, loader: PaddedLoader | None = None, grad: bool | None = None) -> Any:
    """Joins every rank's value, in rank order. Every rank calls it.

    Ranks that share a batch, under `context_parallel` or `tensor_parallel`, count once, with their first rank's value.

    Args:
        value: Tensors are joined along their first dimension and lists end to end, inside any nesting. Any other
            object becomes a list with one entry a rank.
        loader: A prepared loader. The value then has one row for each sample of its current batch, and the rows that
            are padding are left out. A rank whose collator dropped every sample passes `None`, or a value with no rows.
        grad: With `True`, gradients flow back to the rank that made each row, and every rank must call `backward()`.
            Otherwise tensors are detached. Unless it is `False`, detaching more than a scalar warns once.

    Returns:
        The joined value, with the same structure, on every rank.

    Example:
        predictions = sw.gather(logits.argmax(-1), loader=loader)
        logits = images @ sw.gather(texts, grad=True).T
    """
    mesh = job_mesh(current_world())
    leaves: dict[str, Any] = {}
    with mesh.control.propagating_errors("gather()"):
        if grad is not None and not isinstance(grad, bool):
            raise ShardwrightError(f"gather(grad={grad!r}) is not valid.", "Use True or False.")
        if loader is not None and not hasattr(loader, "_without_padding"):
            raise ShardwrightError("gather(loader=) was given a loader that is not prepared.", "Pass it to prepare().")
        _map_leaves(value, "value", loader is not None, leaves.setdefault)
        batch_number = 0
        if loader is not None:
            leaves, batch_number = loader._without_padding(leaves), loader._batch_number()
            mesh = data_mesh(mesh.world, layout_of(loader._data_mesh()))
    absent = loader is not None and not leaves
    mine = None if absent else {path: _describe(leaf) for path, leaf in leaves.items()}
    tracks = bool(grad) and torch.is_grad_enabled()
    reports = mesh.control.gather("gather()", (batch_number, tracks, mine))
    for rank, (number, they_track, _) in enumerate(reports):
        if they_track != reports[0][1]:
            raise ShardwrightError(
                f"gather() keeps gradients on only one of ranks 0 and {rank}.",
                "Pass the same grad= on every rank, and call it under no_grad() on all ranks or on none.",
            )
        if number != reports[0][0]:
            raise ShardwrightError(
                f"gather(loader=) was called for batch {reports[0][0]} on rank 0 and batch {number} on rank {rank}.",
                "Call it for every batch on every rank. Where the collator left a batch empty, pass None.",
            )
    by_data_rank = _one_for_each_group([theirs for _, _, theirs in reports], mesh)
    present = {rank: theirs for rank, theirs in enumerate(by_data_rank) if theirs is not None}
    if not present:
        return value
    if len(present) < mesh.data.size:  # the ranks that passed None need the structure that the others will return
        source = min(present) * mesh.batch.size
        blank = mesh.control.broadcast(None if absent else _map_leaves(value, "value", True, _blank), source)
        if absent:
            value, leaves = blank, dict.fromkeys(present[min(present)])
    notes = [present.get(rank, {path: [] for path in present[min(present)]}) for rank in range(mesh.data.size)]
    for rank, theirs in enumerate(notes):
        if theirs.keys() != notes[0].keys():
            raise ShardwrightError(
                f"gather() was given {list(notes[0])} on rank 0 and {list(theirs)} on rank {rank * mesh.batch.size}.",
                "Pass the same structure on every rank.",
            )
    by_path = {path: [theirs[path] for theirs in notes] for path in notes[0]}
    joined = {path: _join(path, leaves[path], by_path[path], mesh) for path in by_path}
    in_graph = [path for path in by_path if any(note.in_graph for note in _tensors(by_path[path]))]
    if tracks and in_graph:
        joined |= _with_gradients({path: by_path[path] for path in in_graph}, leaves, joined, mesh)
    elif grad is None:
        _warn_if_cut([path for path in in_graph if any(note.numel > 1 for note in _tensors(by_path[path]))], mesh)
    return _map_leaves(value, "value", loader is not None, lambda path, _: joined[path])


def _one_for_each_group(by_rank: list[dict[str, Any] | None], mesh: Mesh) -> list[dict[str, Any] | None]:
    """Returns the notes of each batch group's first rank. The others' must be of tensors with the same shapes."""
    if mesh.batch.size == 1:
        return by_rank
    shapes = [
        None if notes is None else {path: (n.rows, *n.row) for path, n in notes.items() if isinstance(n, _TensorRows)}
        for notes in by_rank
    ]
    for rank, theirs in enumerate(shapes):
        first = rank - rank % mesh.batch.size
        if theirs != shapes[first]:
            raise ShardwrightError(
                f"ranks {first} and {rank} share a batch under {layout_of(mesh)}, but gather() was given "
                f"{shapes[first]} on one and {theirs} on the other.",
                f"Split the data not by rank, but by world().data_rank and data_size, {WHEN_KNOWN}.",
            )
    for rank, notes in enumerate(by_rank):
        first = rank - rank % mesh.batch.size
        if _plain_values(notes) != _plain_values(by_rank[first]):
            _warn_of_dropped_values(first, rank, mesh)
    return by_rank[:: mesh.batch.size]


def _plain_values(notes: dict[str, Any] | None) -> str:
    """Returns a form in which the leaves that are no tensors can be compared, also if they are arrays or NaN."""
    return repr([note for note in (notes or {}).values() if type(note).__repr__ is not object.__repr__])


def _warn_of_dropped_values(first: int, rank: int, mesh: Mesh) -> None:
    global _warned_of_dropping
    if mesh.is_main and _warned_of_dropping is not mesh.world:
        _warned_of_dropping = mesh.world
        warn(
            f"ranks {first} and {rank} share a batch under {layout_of(mesh)}, so gather() keeps only the first one's "
            "value, but the other's differs. If the data is split by rank, use world().data_rank and data_size."
        )


def _with_gradients(
    notes: dict[str, list[Any]], leaves: dict[str, Any], joined: dict[str, Any], mesh: Mesh
) -> dict[str, torch.Tensor]:
    """Returns the joined tensor for each path in `notes`, connected to this rank's graph."""
    if mesh.data.size == 1:
        return {path: torch.atleast_1d(leaves[path]).clone() for path in notes}
    gathered = []
    for path, by_rank in notes.items():
        start = sum(note.rows for note in _tensors(by_rank[: mesh.data.rank]))
        gathered.append(GatheredRows(local=leaves[path], joined=joined[path], start=start))
    return dict(zip(notes, connect(gathered, mesh), strict=True))


def _warn_if_cut(paths: list[str], mesh: Mesh) -> None:
    global _warned
    if paths and mesh.is_main and _warned is not mesh.world:
        _warned = mesh.world
        warn(
            f"gather() detaches {paths[0]}, so a loss on the result does not train what made it. "
            "Pass grad=True to keep the gradients, or grad=False if none are wanted."
        )


@dataclasses.dataclass(frozen=True)
class _TensorRows:
    """What the other ranks must know of a tensor to receive it."""

    rows: int
    row: tuple[tuple[int, ...], torch.dtype, str]  # a row's shape, dtype and device type
    in_graph: bool = False  # autograd is recording, and the tensor requires a gradient

    @property
    def numel(self) -> int:
        return self.rows * math.prod(self.row[0])


def _tensors(notes: list[Any]) -> list[_TensorRows]:
    return [note for note in notes if isinstance(note, _TensorRows)]


def _describe(leaf: Any) -> Any:
    """Returns what is sent of a leaf on the host."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return _TensorRows(
        rows=len(leaf) if leaf.dim() else 1,
        row=(tuple(leaf.shape[1:]), leaf.dtype, leaf.device.type),
        in_graph=leaf.requires_grad and torch.is_grad_enabled(),
    )


def _blank(path: str, leaf: Any) -> Any:
    return torch.empty(0, device="cpu") if isinstance(leaf, torch.Tensor) else []


def _map_leaves(value: Any, path: str, by_sample: bool, leaf: Callable[[str, Any], Any]) -> Any:
    """Replaces each leaf with `leaf(path, old)`. Unlike in `map_tensors`, a leaf need not be a tensor."""
    if isinstance(value, Mapping) and (by_sample or tensors_in(value)):
        return rebuild_mapping(value, {k: _map_leaves(v, f"{path}[{k!r}]", by_sample, leaf) for k, v in value.items()})
    if isinstance(value, (list, tuple)) and (tensors_in(value) or (by_sample and isinstance(value, tuple))):
        return rebuild_sequence(value, [_map_leaves(v, f"{path}[{i}]", by_sample, leaf) for i, v in enumerate(value)])
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and tensors_in(value):
        names = [field.name for field in dataclasses.fields(value)]
        return dataclasses.replace(
            value, **{n: _map_leaves(getattr(value, n), f"{path}.{n}", by_sample, leaf) for n in names}
        )
    return leaf(path, value)


def _join(path: str, mine: Any, notes: list[Any], mesh: Mesh) -> Any:
    """Joins one leaf. `notes` holds each rank's description of it."""
    if not _tensors(notes):
        return [item for note in notes for item in note] if all(isinstance(n, list) for n in notes) else notes
    # A rank with no rows cannot know their shape, so it takes the others'.
    fullest = max(_tensors(notes), key=lambda note: note.rows)
    empty = [note.rows == 0 if isinstance(note, _TensorRows) else isinstance(note, list) and not note for note in notes]
    notes = [
        _TensorRows(rows=0, row=fullest.row) if is_empty else note for note, is_empty in zip(notes, empty, strict=True)
    ]
    if empty[mesh.data.rank] and mesh.data.size > 1:
        shape, dtype, device = fullest.row
        mine = torch.empty(0, *shape, dtype=dtype, device="cpu" if device == "cpu" else mesh.device)
    rows = [getattr(note, "row", "not a tensor") for note in notes]
    for rank, row in enumerate(rows):
        if row != rows[0]:
            raise ShardwrightError(
                f"gather(): the rows of {path} are {rows[0]} on rank 0 and {row} on rank {rank * mesh.batch.size}.",
                "Only the first dimension may differ. Pad the others, or gather `tensor.tolist()`.",
            )
    tensor = torch.atleast_1d(mine.detach())
    longest = max(note.rows for note in notes)
    if mesh.job.size == 1:
        return tensor
    padded = tensor.new_zeros(longest, *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    by_data_rank = _gather_on_host(padded, mesh) if tensor.is_cpu else _gather_on_device(padded, mesh)
    return torch.cat([sent[: note.rows] for sent, note in zip(by_data_rank, notes, strict=True)])


def _gather_on_host(padded: torch.Tensor, mesh: Mesh) -> torch.Tensor:
    """Stacks each batch group's tensor. The control channel has no subgroups, so all ranks send theirs."""
    by_rank = _all_gather(padded, mesh.job.size, mesh.control.group)
    for rank in range(mesh.job.size):
        first = rank - rank % mesh.batch.size
        if rank != first and not torch.equal(raw_bytes(by_rank[rank]), raw_bytes(by_rank[first])):
            _warn_of_dropped_values(first, rank, mesh)
    return by_rank[:: mesh.batch.size]


def _gather_on_device(padded: torch.Tensor, mesh: Mesh) -> torch.Tensor:
    if mesh.batch.size > 1 and padded.numel():  # so that all ranks return the same
        dist.broadcast(raw_bytes(padded), mesh.batch.job_ranks[0], mesh.batch.group)
    return padded[None] if mesh.data.size == 1 else _all_gather(padded, mesh.data.size, mesh.data.group)


def _all_gather(tensor: torch.Tensor, ranks: int, group: dist.ProcessGroup) -> torch.Tensor:
    by_rank = tensor.new_empty(ranks, *tensor.shape)
    if by_rank.numel():
        dist.all_gather(list(raw_bytes(by_rank).chunk(ranks)), raw_bytes(tensor), group)
    return by_rank
