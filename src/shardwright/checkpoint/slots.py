"""The objects of a `save` or `load` call by kind, and their tensors by name, whether they are prepared or not."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.engines.boundary import engine_of
from shardwright.engines.weights import Span, Weight, weight_of
from shardwright.errors import ShardwrightError
from shardwright.nested import is_distributed, local
from shardwright.normalization.wrappers import unwrap
from shardwright.paths import shown
from shardwright.planning.dtypes import is_quantized
from shardwright.planning.survey import MARK, survey
from shardwright.training.ema import EMA
from shardwright.training.loader import PreparedLoader
from shardwright.training.scheduler import is_scheduler

KINDS = ("model", "optimizer", "EMA", "scheduler", "loader", "other object")


def by_kind(objects: Sequence[Any], call: str) -> dict[str, list[Any]]:
    kinds: dict[str, list[Any]] = {kind: [] for kind in KINDS}
    for number, thing in enumerate(objects, 2):
        if thing is not None:
            kinds[_kind(thing, f"argument {number} of {call}")].append(thing)
    return kinds


def _kind(thing: Any, where: str) -> str:
    for kind, base in (("model", nn.Module), ("optimizer", Optimizer), ("EMA", EMA), ("loader", PreparedLoader)):
        if isinstance(thing, base):
            return kind
    if not all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict")):
        raise ShardwrightError(
            f"{where} is a {type(thing).__name__}, which has no state_dict() and load_state_dict().",
            "Prepare a loader first; put plain values in extras=.",
        )
    return "scheduler" if is_scheduler(thing) else "other object"


@dataclass(eq=False)
class Slot:
    """A weight or a buffer."""

    keys: list[str]
    tensor: torch.Tensor
    trains: bool = False
    weight: Weight | None = None  # if an engine runs it

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape if self.weight else self.tensor.shape)

    @property
    def span(self) -> Span:
        return self.weight.span if self.weight else (0, self.tensor.numel())

    @property
    def part(self) -> torch.Tensor:
        return self.weight.engine.part(self.weight) if self.weight else local(self.tensor)

    @property
    def shards(self) -> int:
        """Among how many ranks one copy is divided."""
        return self.weight.engine.shards if self.weight and self.weight.split else 1


def slot_of(weight: Weight) -> Slot:
    return Slot(weight.keys, weight.param, weight.trains, weight)


def slots_of(model: nn.Module) -> list[Slot]:
    """Quantized weights are left out: they never change, and their format is their library's."""
    if engine := engine_of(model):
        slots = [slot_of(weight) for weight in (*engine.weights, *engine.borrowed)]
        slots += [Slot(buffer.keys, buffer.value) for buffer in engine.buffers.all]
    else:
        found = [found for found in survey(unwrap(model), {}).tensors if found.saved and found.kind != "tensor"]
        slots = [
            slot_of(w) if (w := weight_of(f.tensor)) else Slot(f.saved, f.tensor, f.tensor.requires_grad) for f in found
        ]
        for slot, each in zip(slots, found, strict=True):
            slot.keys = each.saved
            if not slot.weight and (slot.tensor.is_meta or is_distributed(slot.tensor)):
                raise ShardwrightError(f"{shown(each.path)} has no whole value here.", "Pass the model to prepare().")
    return [slot for slot in slots if not is_quantized(slot.tensor)]


def editing(slots: Sequence[Slot]) -> list[AbstractContextManager[None]]:
    engines = dict.fromkeys(slot.weight.engine for slot in slots if slot.weight)
    return [engine.editing() for engine in engines] or [nullcontext()]


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    modules = unwrap(model).named_modules()
    return {key: module for key, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state}


def named_slots(optimizer: Optimizer, models: Sequence[nn.Module]) -> tuple[dict[str, Slot], list[str]]:
    """Its tensors by name, in its order, and the names of those that belong to no model."""
    plain = {id(slot.tensor): (model, slot) for model in models if not engine_of(model) for slot in slots_of(model)}
    named: dict[str, Slot] = {}
    owners: dict[int, int] = {}
    outside: list[str] = []
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        weight = weight_of(param)
        owner, slot = (weight.engine.module, slot_of(weight)) if weight else plain.get(id(param), (None, None))
        if slot is None or (weight and MARK not in vars(owner)):
            outside.append(f"outside tensor {len(outside)}")
            named[outside[-1]] = slot or Slot([outside[-1]], param, True)
        else:
            number = owners.setdefault(id(owner), len(owners))
            named[f"{number}:{slot.key}" if number else slot.key] = slot
    return named, outside
