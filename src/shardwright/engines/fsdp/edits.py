"""Keeps the edits that a method of the model makes to parameters.

What a method reads is a gathered *copy*, which FSDP would drop. So each copy is watched, and this rank's slice of an
edited one is written to the shard before the parameter is gathered again.
"""

import torch

from shardwright._compat.edits import EditWatch
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.fsdp.groups import Group
from shardwright.engines.full_tensors import write
from shardwright.engines.methods import lost_edit


class MethodEdits:
    """The copies that one call of a method has been given."""

    def __init__(self, engine: Engine, name: str, root: Group | None) -> None:
        self.engine, self.name, self.root = engine, name, root
        self.unsharded: dict[ParamInfo, EditWatch] = {}  # the root's, which `parameters()` also yields
        self.copies: dict[Group, dict[ParamInfo, list[EditWatch]]] = {}
        self.any_kept = False
        self.watch_root()

    def watch_root(self) -> None:
        if self.root is not None:
            self.unsharded = {info: EditWatch(param) for info, param in self.root.unsharded.items()}

    def watch_copy(self, group: Group, info: ParamInfo, copy: torch.Tensor) -> None:
        if copy is not group.unsharded[info]:
            self.copies.setdefault(group, {}).setdefault(info, []).append(EditWatch(copy))

    def before_read(self, group: Group, info: ParamInfo) -> None:
        """Brings the parameter up to date, and lets go of other blocks' copies, which could add up to the model."""
        self._keep(group, info)
        if not (group.is_root or torch.is_grad_enabled()):
            for other in list(self.copies):
                self.keep_group(other)

    def keep_group(self, group: Group) -> None:
        for info in list(self.copies.get(group, ())):
            self._keep(group, info)
        if group is self.root:
            for info in self.unsharded:
                self._keep(group, info)

    def keep_all(self) -> None:
        for group in list(self.copies):
            self.keep_group(group)
        if self.root is not None:
            self.keep_group(self.root)

    def end(self) -> None:
        for watch in self.unsharded.values():
            watch.end()
        for copies in self.copies.values():
            for watches in copies.values():
                for watch in watches:
                    watch.end()

    def _keep(self, group: Group, info: ParamInfo) -> None:
        if info in self.unsharded and self.unsharded[info].take_edit():
            self._write_back(group, info, self.unsharded[info].tensor)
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

    def _write_back(self, group: Group, info: ParamInfo, edited: torch.Tensor) -> None:
        engine, unsharded = self.engine, group.unsharded[info]
        self.any_kept = True
        if unsharded.dtype != info.dtype:
            raise lost_edit(self.name, info, "FSDP gathers it in 16 bits")
        if edited.numel() and not edited.untyped_storage().nbytes():
            raise lost_edit(self.name, info, "FSDP has freed that copy already")
        engine.wait_for_uploads()
        with torch.no_grad():
            write(info, edited)
            if group.managed.is_unsharded() and edited is not unsharded:
                unsharded.copy_(edited)
        if info in self.unsharded:
            self.unsharded[info].take_edit()
        if engine.mesh.device.type != "cpu":  # the next all-gather runs on another stream
            torch.accelerator.synchronize(engine.mesh.device)
