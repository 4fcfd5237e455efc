"""The objects of a `save` or `load` call by kind, and their tensors by name, whether they are prepared or not."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.data import PreparedLoader
from shardwright.distributed.sharding import ShardSpec
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.engines.boundary import engine_of
from shardwright.engines.contents import survey_prepared
from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor, local_tensor
from shardwright.paths import display_path, join
from shardwright.planning.formats import format_of
from shardwright.planning.survey import PREPARED, survey
from shardwright.step.changes import refresh_records
from shardwright.step.ema import EMA
from shardwright.step.scheduler import is_scheduler
from shardwright.transforms.wrappers import unwrap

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


Span = tuple[int, int]


def flat_range(spec: ShardSpec) -> Span:
    """Format 1 stores a shard as one range of the flattened tensor."""
    boxes, start = spec.boxes(), 0
    for size, offset in zip(spec.shape, boxes[0].offsets if boxes else spec.shape, strict=True):
        start = start * size + offset
    return (start, start + spec.numel()) if boxes else (spec.shape.numel(),) * 2


@dataclass(eq=False)
class Slot:
    """A weight or a buffer."""

    keys: list[str]
    tensor: torch.Tensor
    trains: bool = False
    info: ParamInfo | None = None  # if an engine runs it

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.info.shape if self.info else self.tensor.shape)

    @property
    def span(self) -> Span:
        return flat_range(self.info.spec) if self.info else (0, self.tensor.numel())

    @property
    def part(self) -> torch.Tensor:
        return self.info.engine.local_shard(self.info) if self.info else local_tensor(self.tensor)

    @property
    def shards(self) -> int:
        """Among how many ranks one copy is divided."""
        return self.info.spec.shards.size if self.info else 1


def slot_of(info: ParamInfo) -> Slot:
    return Slot(info.fqns, info.tensor, info.trains, info)


def slots_of(model: nn.Module) -> list[Slot]:
    """What the model holds now. Frozen quantized weights are left out: their format is their library's."""
    if engine := engine_of(model):
        refresh_records(engine)
        found = survey_prepared(engine.module)
    else:
        found = survey(unwrap(model), {}).tensors
    slots = []
    for each in found:
        if not each.fqns or each.kind == "tensor":
            continue
        if info := param_info_of(each.tensor):
            slots.append(Slot(each.fqns, info.tensor, info.trains or info.tensor.requires_grad, info))
        elif each.tensor.is_meta or is_dtensor(each.tensor):
            raise ShardwrightError(
                f"{display_path(each.path)} has no whole value here.", "Pass the model to prepare()."
            )
        else:
            slots.append(Slot(each.fqns, each.tensor, each.tensor.requires_grad))
    return [slot for slot in slots if slot.trains or not format_of(slot.tensor).library_owned]


def first_slots_of(model: nn.Module) -> list[Slot]:
    """What the model held at `prepare`, without any quantized weight. A checkpoint without `live` holds these."""
    slots = slots_of(model)
    if engine := engine_of(model):
        slots = [slot_of(info) for info in (*engine.params, *engine.borrowed) if not info.engine.adopter]
        slots += [Slot(found.fqns, getattr(*found.owners[0])) for found in engine.first_buffers]
    return [slot for slot in slots if not format_of(slot.tensor).library_owned]


def empty_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The buffers that are registered as None, by key."""
    found: dict[str, tuple[nn.Module, str]] = {}
    for path, module in unwrap(model).named_modules():
        found |= {join(path, name): (module, name) for name, value in module._buffers.items() if value is None}
    return found


def editing(slots: Sequence[Slot]) -> list[AbstractContextManager[None]]:
    engines = dict.fromkeys(slot.info.engine for slot in slots if slot.info)
    return [engine.editing() for engine in engines] or [nullcontext()]


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    modules = unwrap(model).named_modules()
    return {key: module for key, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state}


def named_slots(
    optimizer: Optimizer, models: Sequence[nn.Module], live: bool = True
) -> tuple[dict[str, Slot], list[str]]:
    """Its tensors by name, in its order, and the names of those that belong to no model.

    Without `live`, parameters that were added to a model after `prepare` count as belonging to none.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    engines = dict.fromkeys(info.engine for param in params if (info := param_info_of(param)))
    adopters = [engine.adopter() if live and engine.adopter else engine for engine in engines]
    prepared = [engine.module for engine in adopters if engine and PREPARED in vars(engine.module)]
    homes: dict[int, tuple[nn.Module, Slot]] = {}
    for model in dict.fromkeys([*prepared, *(model for model in models if not engine_of(model))]):
        for slot in slots_of(model) if live else first_slots_of(model):
            if id(slot.tensor) not in homes or (slot.info and slot.info.engine.module is model):
                homes[id(slot.tensor)] = model, slot
    named: dict[str, Slot] = {}
    owners: dict[int, int] = {}
    outside: list[str] = []
    for param in params:
        info = param_info_of(param)
        if home := homes.get(id(info.tensor if info else param)):
            number = owners.setdefault(id(home[0]), len(owners))
            named[f"{number}:{home[1].key}" if number else home[1].key] = home[1]
        elif info and PREPARED in vars(info.engine.module):  # frozen and quantized, or no longer in its model
            number = owners.setdefault(id(info.engine.module), len(owners))
            key = info.fqn if info.format.library_owned else f"removed {info.fqn}"
            named[f"{number}:{key}" if number else key] = slot_of(info)
        else:
            outside.append(f"outside tensor {len(outside)}")
            named[outside[-1]] = slot_of(info) if info else Slot([outside[-1]], param, True)
    return named, outside
