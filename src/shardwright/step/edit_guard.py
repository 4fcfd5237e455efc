"""Notices an optimizer that edits the model's own weights or gradients while it holds whole copies of them."""

import torch

from shardwright._compat.tensors import version_of
from shardwright.distributed.fingerprint import fingerprint
from shardwright.engines.base import ParamInfo
from shardwright.errors import ShardwrightError
from shardwright.nested import local_tensor
from shardwright.paths import display_path


class EditGuard:
    """Versions cost nothing, but miss an edit through `.data`. With `by_value`, all ranks compare checksums instead."""

    def __init__(self, infos: list[ParamInfo], by_value: bool) -> None:
        self.infos, self.by_value = infos, by_value
        self.marks = [(self._mark(info.tensor), self._mark(info.tensor.grad)) for info in infos]

    def _mark(self, tensor: torch.Tensor | None) -> int | None:
        if tensor is None:
            return None
        return fingerprint(local_tensor(tensor)) if self.by_value else version_of(tensor)

    def _is_edited(self, info: ParamInfo, weight: int | None, gradient: int | None) -> bool:
        if self._mark(info.tensor) != weight:
            return True
        now = info.tensor.grad  # which the optimizer may clear
        return now is not None and self._mark(now) != gradient and bool(local_tensor(now).any())

    def check(self, optimizer: str) -> None:
        edited = [int(self._is_edited(info, *marks)) for info, marks in zip(self.infos, self.marks, strict=True)]
        if self.by_value and self.infos:  # an edit may change only some ranks' shards
            edited = self.infos[0].engine.mesh.control.all_max(edited)
        if any(edited):
            raise ShardwrightError(
                f"{optimizer} edited {display_path(self.infos[edited.index(1)].path)} through the model while it was "
                "stepping a whole copy of it, which would overwrite the edit.",
                "Edit the tensors in its param_groups, or move the edit to a step hook or to the loop.",
            )
