"""Restores models, optimizers and averages. Each function checks and verifies, and returns the change to make."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.checkpoint.codec import decode, dtype_named, package_of
from shardwright.checkpoint.reader import Checkpoint
from shardwright.checkpoint.slots import (
    Slot,
    editing,
    empty_buffers,
    first_slots_of,
    flat_range,
    named_slots,
    slot_of,
    slots_of,
    with_extra_state,
)
from shardwright.checkpoint.writer import Run
from shardwright.errors import ShardwrightError, listing
from shardwright.step.ema import EMA
from shardwright.step.optim_shards import conform, state_device
from shardwright.step.optimizer import stepper_of
from shardwright.transforms.optimizer_state import follow, recast
from shardwright.transforms.wrappers import device_of

Change = Callable[[], None]
_OF_THIS_RUN = ("params", "param_names", "foreach", "fused", "capturable")  # how a group is stepped, not to where


def _require_match(what: str, checkpoint: Checkpoint, problems: dict[str, Collection[str]]) -> None:
    if any(problems.values()):
        raise ShardwrightError(
            f"the checkpoint {checkpoint.path} does not match the {what}.",
            *(f"{problem}: {listing(sorted(keys))}." for problem, keys in problems.items() if keys),
            f"Build the {what} as it was when it was saved, or leave it out of load().",
        )


def _misshapen(checkpoint: Checkpoint, slots: dict[str, Slot]) -> list[str]:
    return [
        f"{slot.key} ({checkpoint.shape(name)} in the checkpoint, {slot.shape} here)"
        for name, slot in slots.items()
        if checkpoint.shape(name) != slot.shape
    ]


def _fill(checkpoint: Checkpoint, slots: dict[str, Slot], part: Callable[[Slot], torch.Tensor]) -> Change:
    for name, slot in slots.items():
        checkpoint.verify(name, slot.span)

    def change() -> None:
        with ExitStack() as stack:
            for context in editing(list(slots.values())):
                stack.enter_context(context)
            parts = {name: part(slot) for name, slot in slots.items()}
            dense = {name: value.contiguous() for name, value in parts.items()}
            checkpoint.read({name: Run(s.shape, s.span[0], dense[name].view(-1)) for name, s in slots.items()})
            for name, value in parts.items():
                if dense[name] is not value:
                    value.copy_(dense[name])

    return change


def model(checkpoint: Checkpoint, name: str, entry: dict[str, Any], module: nn.Module) -> list[Change]:
    stored = {key: f"{name}/{keys[0]}" for keys in entry["keys"] for key in keys}
    slots = slots_of(module) if checkpoint.content.get("live") else first_slots_of(module)
    partial, empty = checkpoint.content["trainable_only"], empty_buffers(module)
    late = {key: checkpoint.whole(stored[key]) for key in empty.keys() & stored.keys()}
    found = {stored[slot.key]: slot for slot in slots if slot.key in stored}
    problems: dict[str, Collection[str]] = {
        "Not in the checkpoint": [s.key for s in slots if s.key not in stored and (s.trains or not partial)],
        "Not in the model": stored.keys() - {key for slot in slots for key in slot.keys} - late.keys(),
        "Of another shape": _misshapen(checkpoint, found),
        "Tied otherwise": [s.key for s in slots if s.key in stored and found[stored[s.key]] is not s],
    }
    _require_match("model", checkpoint, problems)
    extra, owners = checkpoint.value(entry["extra_state"]), with_extra_state(module)

    def set_extra_state() -> None:
        for key in extra.keys() & owners.keys():
            owners[key].set_extra_state(extra[key])

    def set_late_buffers() -> None:
        for key, value in late.items():
            setattr(*empty[key], value.to(device_of(module)))

    return [_fill(checkpoint, found, lambda slot: slot.part), set_late_buffers, set_extra_state]


def ema(checkpoint: Checkpoint, name: str, entry: dict[str, Any], average: EMA) -> list[Change]:
    average._require_own_weights("load()")
    slots, stored = {info.fqn: slot_of(info) for info in average._averages}, set(entry["keys"])
    found = {f"{name}/{key}": slot for key, slot in slots.items() if key in stored}
    problems: dict[str, Collection[str]] = {"Averaged in only one": stored ^ slots.keys()}
    _require_match("EMA", checkpoint, problems | {"Of another shape": _misshapen(checkpoint, found)})
    fill = _fill(checkpoint, found, lambda slot: average._averages[slot.info])  # type: ignore[index]
    return [fill, lambda: setattr(average, "decay", entry["decay"])]


def optimizer(checkpoint: Checkpoint, name: str, entry: Any, target: Optimizer, models: list[Any]) -> list[Change]:
    slots, outside = named_slots(target, models, bool(checkpoint.content.get("live")))
    keys, package = {id(slot.tensor): key for key, slot in slots.items()}, package_of(target)
    now = {keys[id(param)]: number for number, group in enumerate(target.param_groups) for param in group["params"]}
    then = {key: number for number, group in enumerate(entry["groups"]) for key in group}
    counts = len(entry["groups"]), len(target.param_groups)
    problems: dict[str, Collection[str]] = {
        "Its class was": [entry["class"]] * (entry["class"] != type(target).__name__),
        "Its number of groups was": [str(counts[0])] * (counts[0] != counts[1]),
        "Not in the checkpoint": now.keys() - then.keys(),
        "Not in the optimizer": then.keys() - now.keys(),
        "In another group": [key for key in now if then.get(key, now[key]) != now[key]],
    }
    _require_match("optimizer", checkpoint, problems)
    loose = {f"{name}/{key}": slots[key] for key in outside}
    _require_match("optimizer", checkpoint, {"Of another shape": _misshapen(checkpoint, loose)})
    mine = {slots[k]: (state, target.param_groups[now[k]]) for k, state in entry["state"].items() if _steps(slots[k])}
    for slot, (state, _) in mine.items():
        decode(state["values"], _verifier(checkpoint, slot), package)
    settings, common = checkpoint.value(entry["settings"], package), checkpoint.value(entry["common"], package)

    def change() -> None:
        target.state = defaultdict(dict, common)  # frees the old state first
        wanted: dict[str, Run] = {}
        read = {
            slot: decode(s["values"], _allocator(checkpoint, slot, wanted), package) for slot, (s, _) in mine.items()
        }
        checkpoint.read(wanted)
        for slot, (state, group) in mine.items():
            values = recast(read.pop(slot), dtype_named(state["dtype"]), slot.tensor.dtype)
            target.state[slot.tensor] = follow(values, _device(slot), slot.tensor.dtype, group)
        conform(target)
        for group, saved in zip(target.param_groups, settings, strict=True):
            for setting, value in saved.items():
                if isinstance(group.get(setting), torch.Tensor) and isinstance(value, torch.Tensor):
                    group[setting].copy_(value)
                elif setting not in _OF_THIS_RUN:
                    group[setting] = value
        if stepper := stepper_of(target):
            stepper.resume(entry["steps"], entry["loss_scale"])

    return [_fill(checkpoint, loose, lambda slot: slot.part), change]


def _steps(slot: Slot) -> bool:
    return slot.info is None or slot.info.optim_shard is not None


def _span(slot: Slot) -> tuple[int, int]:
    return flat_range(slot.info.optim_spec) if slot.info else slot.span


def _device(slot: Slot) -> torch.device:
    return state_device(slot.info) if slot.info else slot.tensor.device


def _verifier(checkpoint: Checkpoint, slot: Slot) -> Callable[[Any], torch.Tensor]:
    def verify(reference: Any) -> torch.Tensor:
        if isinstance(reference, str):
            return checkpoint.whole(reference)
        name = reference["like_weight"]
        _require_match("optimizer", checkpoint, {"Of another shape": _misshapen(checkpoint, {name: slot})})
        checkpoint.verify(name, _span(slot))
        return torch.empty(0)

    return verify


def _allocator(checkpoint: Checkpoint, slot: Slot, wanted: dict[str, Run]) -> Callable[[Any], torch.Tensor]:
    def allocate(reference: Any) -> torch.Tensor:
        if isinstance(reference, str):
            return checkpoint.whole(reference)
        name, (start, stop) = reference["like_weight"], _span(slot)
        elements = torch.empty(stop - start, dtype=checkpoint.dtype(name), device=_device(slot))
        wanted[name] = Run(slot.shape, start, elements)
        return slot.info.engine.as_state(slot.info, elements) if slot.info else elements.view(slot.shape)

    return allocate
