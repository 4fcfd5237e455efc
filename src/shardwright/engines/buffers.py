"""A model's persistent buffers. Those that change follow rank 0's after each step; constant ones are never sent.

Each rank notices a change by itself, without waiting for its device. The ranks then agree, once, to add that buffer
to the step's broadcast. Values are compared only for a buffer that has been touched, and on audited steps.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from shardwright._compat.modules import (
    buffer_table,
    non_persistent_names,
)
from shardwright.distributed.fingerprint import fingerprint
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.rendezvous import Rendezvous
from shardwright.engines.contents import Contents
from shardwright.engines.writes import WriteWatch
from shardwright.nested import raw_bytes

Key = tuple[str, str]  # a module's name, and the buffer's in it
Layout = tuple[torch.Size, torch.dtype]

_GRACE = 5.0  # seconds to wait for the other ranks to notice the same change


@dataclass
class _Constant:
    writes: WriteWatch
    fingerprint: int
    restless: bool  # it was touched at the last step, and kept its value


class Buffers:
    """Keeps one model's buffers alike on the ranks of a job."""

    def __init__(self, contents: Contents, mesh: Mesh) -> None:
        self.contents, self.mesh = contents, mesh
        self.constant: dict[Key, _Constant] = {}
        self.changing: dict[Key, Layout] = {}  # the same on all ranks
        self.noticed: set[Key] = set()  # changed on this rank, and not agreed on yet
        self.steps = 0
        self.number = mesh.control.barriers  # tells the models of a job apart, alike on all ranks
        if mesh.job.size > 1:
            for key, value in self.current().items():
                self.watch(key, value, fingerprint(value))

    def current(self) -> dict[Key, torch.Tensor]:
        found = {}
        for path, module in self.contents.modules.items():
            for name, value in buffer_table(module).items():
                if value is not None and name not in non_persistent_names(module):
                    found[path, name] = value
        return found

    def watch(self, key: Key, value: torch.Tensor, checksum: int, restless: bool = False) -> None:
        self.constant[key] = _Constant(WriteWatch(value), checksum, restless)

    def follow_main(self, audited: bool) -> None:
        """Gives every rank rank 0's changing buffers. All call it after each real step, with the same `audited`."""
        if self.mesh.job.size == 1:
            return
        self.steps += 1
        thorough, current = audited or self.steps == 1, self.current()
        news = self.notice(current, thorough)
        reshaped = any(key not in current or _layout(current[key]) != was for key, was in self.changing.items())
        if thorough or reshaped:
            if self.mesh.control.barrier("the exchange of buffers", bool(self.noticed) or reshaped)[1]:
                current = self.agree(current)
        elif news and Rendezvous(self.mesh.control, f"buffers {self.number} {self.steps}").all_arrive(_GRACE):
            current = self.agree(current)
        if self.changing:
            self.broadcast([current[key] for key in self.changing])

    def notice(self, current: dict[Key, torch.Tensor], thorough: bool) -> bool:
        """Whether a buffer has changed that had been constant."""
        count = len(self.noticed)
        for key, value in current.items():
            if key in self.changing or key in self.noticed:
                continue
            was = self.constant.get(key)
            touched = was is None or was.writes.may_have_changed(value)
            if was is not None and not (touched or thorough):
                was.restless = False
            elif was is None or (touched and was.restless) or fingerprint(value) != was.fingerprint:
                self.noticed.add(key)  # sending a restless one costs less than comparing it at every step
            else:
                self.watch(key, value, was.fingerprint, restless=touched)
        return len(self.noticed) > count

    def agree(self, current: dict[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        """Gives every rank the same list of changing buffers, each with the shape that it has on rank 0."""
        control = self.mesh.control
        # A module's buffers go together, since batch norm's kernel counts no version for its statistics.
        mine = {path for path, _ in (*self.changing, *self.noticed)}
        paths = set().union(*control.gather("the exchange of buffers", mine))
        self.changing = control.broadcast({key: _layout(value) for key, value in current.items() if key[0] in paths})
        for key, layout in self.changing.items():
            if key not in current or _layout(current[key]) != layout:
                value = torch.empty(layout[0], dtype=layout[1], device=self.mesh.device)
                buffer_table(self.contents.modules[key[0]])[key[1]] = value
            if was := self.constant.pop(key, None):
                was.writes.end()
        current = self.current()
        for key in (self.noticed & current.keys()) - self.changing.keys():  # rank 0 has no such buffer yet
            self.watch(key, current[key], fingerprint(current[key]))
        self.noticed = set()
        return current

    def broadcast(self, values: list[torch.Tensor]) -> None:
        values = sorted(values, key=lambda value: -value.dtype.itemsize)  # so that each is aligned
        message = torch.cat([raw_bytes(value).to(self.mesh.device) for value in values])
        if not len(message):
            return
        dist.broadcast(message, 0, self.mesh.job.group)
        for value, part in zip(values, message.split([value.nbytes for value in values]), strict=True):
            with torch.inference_mode(value.is_inference()):
                value.data.copy_(part.view(value.dtype).view(value.shape))


def _layout(value: torch.Tensor) -> Layout:
    return value.shape, value.dtype
