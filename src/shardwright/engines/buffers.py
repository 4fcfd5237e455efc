"""A model's buffers. Those that training changes follow rank 0's, as under DDP; constant ones are never sent."""

import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from shardwright.nested import raw_bytes
from shardwright.planning.plan import ModelPlan
from shardwright.runtime.world import World


@dataclass(frozen=True)
class Buffer:
    keys: list[str]  # none if it is not persistent
    hidden: bool
    home: nn.Module
    name: str

    @property
    def value(self) -> torch.Tensor:
        """Looked up each time, since a model may assign a new tensor."""
        return self.home._buffers[self.name]  # type: ignore[return-value]


class Buffers:
    def __init__(self, model: ModelPlan, here: World) -> None:
        found = [found for found in model.survey.tensors if found.kind == "buffer" and found.saved]
        self.here = here
        self.all = [Buffer(each.saved, each.hidden, *each.homes[0]) for each in found]
        self.first = [(weakref.ref(buffer.value), buffer.value._version) for buffer in self.all]
        self.changing: list[Buffer] | None = None if self.all and here.size > 1 else []

    def follow_main(self) -> None:
        if self.changing is None:
            # Batch norm's kernel counts no version for its statistics, so a module's buffers go together.
            changed = {
                id(buffer.home)
                for buffer, (was, version) in zip(self.all, self.first, strict=True)
                if buffer.value is not was() or buffer.value._version != version
            }
            flags = [
                int(id(b.home) in changed or (b.name.startswith("running_") and b.home.training)) for b in self.all
            ]
            self.here.peers.meet("the first step")
            self.changing = [b for b, flag in zip(self.all, self.here.peers.greatest(flags), strict=True) if flag]
        if self.changing:
            values = sorted((buffer.value for buffer in self.changing), key=lambda value: -value.dtype.itemsize)
            message = torch.cat([raw_bytes(value) for value in values])
            dist.broadcast(message, 0, self.here.group)
            for value, part in zip(values, message.split([value.nbytes for value in values]), strict=True):
                value.data.copy_(part.view(value.dtype).view(value.shape))
