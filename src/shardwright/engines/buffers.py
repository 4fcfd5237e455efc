"""A model's persistent buffers. Those that change follow rank 0's after each step; constant ones are never sent.

Each rank notices a change by itself, without waiting for its device. The ranks then agree, once, to add that buffer
to the step's broadcast. Values are compared only for a buffer that has been touched, and on audited steps.
"""

import copy
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardwright.engines.contents import Contents
from shardwright.nested import raw_bytes
from shardwright.normalization.fingerprint import fingerprint
from shardwright.runtime.rendezvous import all_arrive
from shardwright.runtime.world import World

Key = tuple[str, str]  # a module's name, and the buffer's in it
Layout = tuple[torch.Size, torch.dtype]

_GRACE = 5.0  # seconds to wait for the other ranks to notice the same change
_DATA: Any = vars(torch._C.TensorBase)["data"]
_touched: set[int] = set()  # ids of the buffers whose `.data` was used


class _Watched(torch.Tensor):
    """A buffer that has been constant so far. An edit through `.data` counts no version, so this notes its use."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> torch.Tensor:  # type: ignore[override]
        _touched.add(id(self))
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _touched.add(id(self))
        _DATA.__set__(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())


@dataclass
class _Constant:
    tensor: "weakref.ref[torch.Tensor]"
    version: int
    fingerprint: int
    restless: bool = False  # it was touched at the last step, and kept its value

    def is_touched(self, value: torch.Tensor) -> bool:
        return self.tensor() is not value or _version(value) != self.version or id(value) in _touched


class Buffers:
    def __init__(self, contents: Contents, here: World) -> None:
        self.contents, self.here = contents, here
        self.constant: dict[Key, _Constant] = {}
        self.changing: dict[Key, Layout] = {}  # the same on all ranks
        self.noticed: set[Key] = set()  # changed on this rank, and not agreed on yet
        self.steps = 0
        if here.size > 1:
            for key, value in self.current().items():
                self.watch(key, value, fingerprint(value))

    def current(self) -> dict[Key, torch.Tensor]:
        found = {}
        for path, module in self.contents.modules.items():
            for name, value in module._buffers.items():
                if value is not None and name not in module._non_persistent_buffers_set:
                    found[path, name] = value
        return found

    def watch(self, key: Key, value: torch.Tensor, checksum: int, restless: bool = False) -> None:
        if type(value) is torch.Tensor and value.layout == torch.strided:
            value.__class__ = _Watched
        self.constant[key] = _Constant(weakref.ref(value), _version(value), checksum, restless)
        _touched.discard(id(value))

    def follow_main(self, audited: bool) -> None:
        """All ranks call it after each real step, with the same `audited`."""
        if self.here.size == 1:
            return
        self.steps += 1
        thorough, current = audited or self.steps == 1, self.current()
        news = self.notice(current, thorough)
        reshaped = any(key not in current or _layout(current[key]) != was for key, was in self.changing.items())
        if thorough or reshaped:
            if self.here.peers.meet("the exchange of buffers", bool(self.noticed) or reshaped)[1]:
                current = self.agree(current)
        elif news and all_arrive(self.here.peers, f"buffers {self.steps}", _GRACE):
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
            touched = was is None or was.is_touched(value)
            if was is not None and not (touched or thorough):
                was.restless = False
            elif was is None or (touched and was.restless) or fingerprint(value) != was.fingerprint:
                self.noticed.add(key)  # sending a restless one costs less than comparing it at every step
            else:
                self.watch(key, value, was.fingerprint, restless=touched)
        return len(self.noticed) > count

    def agree(self, current: dict[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        """Gives every rank the same list of changing buffers, each with the shape that it has on rank 0."""
        peers = self.here.peers
        # A module's buffers go together, since batch norm's kernel counts no version for its statistics.
        mine = {path for path, _ in (*self.changing, *self.noticed)}
        paths = set().union(*peers.gather("the exchange of buffers", mine))
        self.changing = peers.broadcast({key: _layout(value) for key, value in current.items() if key[0] in paths})
        for key, layout in self.changing.items():
            if key not in current or _layout(current[key]) != layout:
                value = torch.empty(layout[0], dtype=layout[1], device=self.here.device)
                self.contents.modules[key[0]]._buffers[key[1]] = value
            elif type(current[key]) is _Watched:
                current[key].__class__ = torch.Tensor
            self.constant.pop(key, None)
        current = self.current()
        for key in (self.noticed & current.keys()) - self.changing.keys():  # rank 0 has no such buffer yet
            self.watch(key, current[key], fingerprint(current[key]))
        self.noticed = set()
        return current

    def broadcast(self, values: list[torch.Tensor]) -> None:
        values = sorted(values, key=lambda value: -value.dtype.itemsize)  # so that each is aligned
        message = torch.cat([raw_bytes(value).to(self.here.device) for value in values])
        if not len(message):
            return
        dist.broadcast(message, 0, self.here.group)
        for value, part in zip(values, message.split([value.nbytes for value in values]), strict=True):
            with torch.inference_mode(value.is_inference()):
                value.data.copy_(part.view(value.dtype).view(value.shape))


def _layout(value: torch.Tensor) -> Layout:
    return value.shape, value.dtype


def _version(value: torch.Tensor) -> int:
    return 0 if value.is_inference() else value._version
