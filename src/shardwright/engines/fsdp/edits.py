"""Keeps the edits that the model's own code makes to its parameters, in `forward` or in a method.

What that code reads is a gathered *copy*, which FSDP would drop. So each copy is watched, and this rank's slice of an
edited one is written to the shard before the copy is freed. That is exact only if all ranks made the same edit, which
is checked.
"""

from collections.abc import Callable
from functools import partial

import torch

from shardwright._compat.edits import EditWatch, StorageWatch, real_data
from shardwright._compat.module_calls import CALL
from shardwright.distributed.fingerprint import fingerprint
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.fsdp.groups import Group
from shardwright.engines.fsdp.parts import joined, memory_of, own_part
from shardwright.engines.methods import lost_edit
from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor
from shardwright.paths import display_path

_EVERY_RANK = (
    "Each rank keeps only its shard of the result, so all must make the same edit. Compute it from values that the "
    "ranks share, as sw.gather and sw.mean give, or keep what each rank updates by itself in a buffer."
)


class Edits:
    """The gathered copies of one model's parameters."""

    def __init__(self, engine: Engine, groups: list[Group], write: Callable[[ParamInfo, torch.Tensor], None]) -> None:
        self.engine, self.write = engine, write
        self.method = CALL  # the one that is running, or ran last
        self.root = next((group for group in groups if group.is_root), None)
        self.unsharded: dict[ParamInfo, StorageWatch] = {}  # FSDP's own copies
        self.copies: dict[Group, dict[ParamInfo, list[EditWatch]]] = {}  # those made for reads outside a block
        for group in groups:
            group.on_first_gather = partial(self._watch_group, group)
            group.managed.wrap_reshard(partial(self._reshard, group))
            group.managed.before_all_gather(partial(self._keep_copies, group))

    def _watch_group(self, group: Group) -> None:
        self.unsharded |= {
            # The compiler takes no subclass of DTensor.
            info: StorageWatch(param, subclass=is_dtensor(param) and not self.engine.options.compile)
            for info, param in group.unsharded.items()
        }

    def _reshard(self, group: Group, reshard: Callable[[], None]) -> None:
        try:
            if group.managed.is_unsharded():
                self.keep_group(group)
        except BaseException:
            reshard()
            group.forget_gathered(group.unsharded)  # a refused edit must not live on in a kept copy
            raise
        reshard()

    def watch_copy(self, group: Group, info: ParamInfo, copy: torch.Tensor) -> None:
        if copy is not group.unsharded[info]:
            self.copies.setdefault(group, {}).setdefault(info, []).append(EditWatch(copy))

    def before_read(self, group: Group, info: ParamInfo) -> None:
        """Brings the parameter up to date, and lets go of other blocks' copies, which could add up to the model."""
        self.keep(group, info)
        if not group.is_root:
            for other in list(self.copies):
                self._keep_copies(other)

    def keep_all(self) -> None:
        for group in list(self.copies):
            self._keep_copies(group)
        if self.root is not None and self.root.managed.is_unsharded():
            self.keep_group(self.root)

    def keep_group(self, group: Group) -> None:
        if group in self.copies:
            self._keep_copies(group)
        for info in group.unsharded:
            if self.unsharded[info].take_edit():
                self._write_back(group, info, group.unsharded[info])

    def _keep_copies(self, group: Group) -> None:
        for info in list(self.copies.get(group, ())):
            self.keep(group, info)

    def keep(self, group: Group, info: ParamInfo) -> None:
        if info in self.unsharded and self.unsharded[info].take_edit():
            self._write_back(group, info, group.unsharded[info])
        copies = self.copies.get(group)
        if not copies or info not in copies:
            return
        for watch in copies[info]:
            if watch.take_edit():
                self._write_back(group, info, watch.tensor)
        copies[info] = [watch for watch in copies[info] if not watch.is_abandoned()]
        if not copies[info]:
            del copies[info]
        if not copies:
            del self.copies[group]

    def forget_copies(self) -> None:
        for copies in self.copies.values():
            for watches in copies.values():
                for watch in watches:
                    watch.end()
        self.copies.clear()

    def overwrite(self, group: Group, info: ParamInfo, full: torch.Tensor) -> None:
        """Gives FSDP's copy the values that the shards have been given."""
        real_data(memory_of(group.unsharded[info])).copy_(own_part(full.detach(), info))

    def _write_back(self, group: Group, info: ParamInfo, edited: torch.Tensor) -> None:
        method, unsharded = "forward" if self.method == CALL else self.method, group.unsharded[info]
        if unsharded.dtype != info.dtype:
            raise lost_edit(method, info, "FSDP gathers it in 16 bits")
        is_resharded = edited is unsharded and not group.managed.is_unsharded()  # even if its memory was kept
        memory = memory_of(edited)
        if is_resharded or (memory.numel() and not memory.untyped_storage().nbytes()):
            if is_resharded:
                group.forget_gathered([info])
            raise lost_edit(method, info, "FSDP has freed that copy already")
        mesh, path = self.engine.mesh, display_path(info.path)
        place = f"the model's edit of {path}"
        if is_dtensor(edited):
            mesh.control.barrier(place, hint=_EVERY_RANK)
        full = joined(edited.detach(), info)
        if mesh.job.size > 1:
            low, high = mesh.control.barrier(place, fingerprint(full), hint=_EVERY_RANK)
            if low != high:
                raise ShardwrightError(f"model.{method}() edits {path} differently on different ranks.", _EVERY_RANK)
        self.write(info, full)
        if not group.managed.is_unsharded():
            group.forget_gathered([info])
        elif edited is not unsharded:
            self.overwrite(group, info, full)
