"""Notices an optimizer that edits the model's own weights or gradients while it holds whole copies of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from shardwright.distributed.fingerprint import fingerprint
from shardwright.engines.base import ParamInfo
from shardwright.errors import ShardwrightError
from shardwright.nested import local_tensor
from shardwright.paths import display_path


@contextmanager
def refusing_edits(infos: list[ParamInfo], optimizer: str, by_value: bool) -> Iterator[None]:
    """The engine's count of edits costs nothing, but misses one to a local shard. `by_value` compares checksums too.

    The optimizer may clear the gradients.
    """
    before = [_checksums(info) for info in infos] if by_value else []
    with ExitStack() as stack:
        counters = [stack.enter_context(info.engine.counting_edits(info)) for info in infos]
        yield
        edited = [int(count() > 0 and _has_gradient(info)) for info, count in zip(infos, counters, strict=True)]
    if before:
        for index, (info, (weight, gradient)) in enumerate(zip(infos, before, strict=True)):
            now = _checksums(info)
            edited[index] |= now[0] != weight or (now[1] != gradient and _has_gradient(info))
        edited = infos[0].engine.mesh.control.all_max(edited)  # an edit may change only some ranks' shards
    if any(edited):
        raise ShardwrightError(
            f"{optimizer} edited {display_path(infos[edited.index(1)].path)} through the model while it was "
            "stepping a whole copy of it, which would overwrite the edit.",
            "Edit the tensors in its param_groups, or move the edit to a step hook or to the loop.",
        )


def _checksums(info: ParamInfo) -> tuple[int, int | None]:
    gradient: torch.Tensor | None = info.engine.gradient(info)
    return fingerprint(local_tensor(info.tensor)), None if gradient is None else fingerprint(gradient)


def _has_gradient(info: ParamInfo) -> bool:
    gradient = info.engine.gradient(info)
    return gradient is not None and bool(gradient.any())
