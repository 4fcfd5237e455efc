"""Turns the objects of a `save` call into a manifest and this rank's share of the tensors."""

import dataclasses
import zlib
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.checkpoint.codec import encode, package_of
from shardwright.checkpoint.layout import layout_of
from shardwright.checkpoint.slots import Slot, flat_range, named_slots, slot_of, slots_of, with_extra_state
from shardwright.checkpoint.writer import Share
from shardwright.distributed import rng
from shardwright.distributed.control import digest
from shardwright.distributed.fingerprint import fingerprint
from shardwright.distributed.world import World
from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.nested import is_dtensor, local_tensor, map_tensors
from shardwright.step.ema import EMA
from shardwright.step.optimizer import stepper_of

_SMALL = 1 << 12  # elements; fewer are not worth dividing among the ranks that all have them


def states_in_rows(optimizer: Optimizer) -> dict[Any, Any]:
    """Its state, with whole tensors for DTensors that are not split as their weight is. All ranks call it."""

    def settle(param: Any, tensor: Any) -> torch.Tensor:
        alike = is_dtensor(tensor) and (tensor.shape, tensor.placements) == (param.shape, param.placements)
        return tensor.full_tensor() if is_dtensor(tensor) and not alike else tensor

    return {
        param: map_tensors(state, partial(settle, param), objects=True) if is_dtensor(param) else state
        for param, state in optimizer.state.items()
    }


class Collector:
    """Nothing here communicates, so a refusal on one rank can be told to all."""

    def __init__(self, world: World, trainable_only: bool) -> None:
        self.world, self.trainable_only = world, trainable_only
        self.share = Share()
        self.entries: dict[str, list[str]] = {}  # the names in the share of each thing that `own` added

    def add(self, name: str, slot: Slot, span: tuple[int, int], part: torch.Tensor, shards: int) -> None:
        """Ranks that hold the same elements each write some of them."""
        copies, copy, length = self.world.size // shards, self.world.rank // shards, span[1] - span[0]
        if slot.info is None or not slot.info.engine.options.audit:  # the copies may differ, and rank 0's counts
            start, stop = 0, length if copy == 0 else 0
        elif length < _SMALL * copies or not part.is_contiguous():
            start, stop = 0, length * (copy == zlib.crc32(name.encode()) % copies)
        else:
            start, stop = length * copy // copies, length * (copy + 1) // copies
        if stop > start or (self.world.is_main and 0 in slot.shape):
            self.share.add(name, slot.shape, span[0] + start, part.reshape(-1)[start:stop])

    def shared(self, value: Any, where: str, package: str = "") -> Any:
        """A value of which rank 0's counts. The others check theirs too."""
        return encode(value, where, (self.share if self.world.is_main else Share()).add_whole, package)

    def model(self, name: str, model: nn.Module) -> dict[str, Any]:
        slots = [slot for slot in slots_of(model) if slot.trains or not (self.trainable_only and _is_weight(slot))]
        for slot in slots:
            if _is_weight(slot):
                self.add(f"{name}/{slot.key}", slot, slot.span, slot.part, slot.shards)
            elif self.world.is_main:
                self.share.add_whole(slot.part, f"{name}/{slot.key}")
        extra = {key: module.get_extra_state() for key, module in with_extra_state(model).items()}
        return {
            "keys": [slot.keys for slot in slots],
            "extra_state": self.shared(extra, f"{name}: get_extra_state()"),
            "export": dataclasses.asdict(layout_of(model)) if self.world.is_main else None,
        }

    def ema(self, name: str, ema: EMA) -> dict[str, Any]:
        ema._require_own_weights("save()")
        for info, average in ema._averages.items():
            self.add(f"{name}/{info.fqn}", slot_of(info), flat_range(info.spec), average, slot_of(info).shards)
        return {"decay": ema.decay, "keys": [info.fqn for info in ema._averages]}

    def optimizer(self, name: str, optimizer: Optimizer, states: Any, models: list[nn.Module]) -> dict[str, Any]:
        stepper, package = stepper_of(optimizer), package_of(optimizer)
        if stepper and stepper.window.micro_step:
            raise ShardwrightError(
                f"save() was called inside an accumulation window ({stepper.window.micro_step} of "
                f"{stepper.window.size} micro-batches), whose gradients a checkpoint does not hold.",
                "Save after a real step: `if opt.stepped: sw.save(...)`.",
            )
        slots, outside = named_slots(optimizer, models)
        for key in outside:
            self.add(f"{name}/{key}", slots[key], slots[key].span, slots[key].part, 1)
        keys = {id(slot.tensor): key for key, slot in slots.items()}
        settings = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        trees = {key: self.state(f"{name}/{key}", s, states.get(s.tensor), package) for key, s in slots.items()}
        scaler = stepper.window.scaler if stepper else None
        return {
            "class": type(optimizer).__name__,
            "groups": [[keys[id(param)] for param in group["params"]] for group in optimizer.param_groups],
            "settings": self.shared(settings, f"{name}: param_groups", package),
            "outside": outside,
            "state": {key: tree for key, tree in trees.items() if tree},
            "common": self.shared({k: v for k, v in states.items() if isinstance(k, str)}, f"{name}: state", package),
            "steps": stepper.window.steps if stepper else 0,
            "loss_scale": dataclasses.asdict(scaler) if scaler else None,
        }

    def state(self, name: str, slot: Slot, state: Any, package: str) -> dict[str, Any] | None:
        """Adds this rank's part of one weight's state. One of the ranks returns its description."""
        info = slot.info
        optim_shard, span = (info.optim_shard, flat_range(info.optim_spec)) if info else (slot.tensor, slot.span)
        if not state or optim_shard is None:
            return None
        shards = info.optim_spec.shards.size if info else 1
        first = span[0] == 0 and self.world.rank // shards == zlib.crc32(name.encode()) % (self.world.size // shards)

        def tensor(value: torch.Tensor, where: str) -> Any:
            if not where.endswith("['step']") and value.shape in (local_tensor(optim_shard).shape, slot.shape):
                part = local_tensor(value)
                whole = part.shape == slot.shape and part.numel() != span[1] - span[0]
                self.add(where, slot, span, part.reshape(-1)[slice(*span)] if whole else part, shards)
                return {"like_weight": where}
            return self.share.add_whole(value, where) if first else None

        tree = encode(dict(state), name, tensor, package)
        return {"dtype": dtype_text(slot.tensor.dtype), "values": tree} if first else None

    def own(self, kinds: dict[str, list[Any]]) -> dict[str, int]:
        """Adds what may differ from rank to rank, and returns a digest of each."""
        values = {"random": (rng.capture(self.world.device), "")}
        for kind in ("scheduler", "loader", "other object"):
            values |= {f"{kind} {i}": (thing.state_dict(), package_of(thing)) for i, thing in enumerate(kinds[kind])}
        digests = {}
        for name, (value, package) in values.items():
            prefix, before = f"rank {self.world.rank}/", len(self.share)
            tree = encode(value, name, lambda t, where, p=prefix: self.share.add_whole(t, p + where), package)  # type: ignore[misc]
            prints = [fingerprint(run.elements) for run in list(self.share.values())[before:]]
            digests[name] = digest((repr(tree).replace(prefix, ""), prints))
            self.share.add_json(f"{prefix}{name}.json", tree)
            self.entries[name] = list(self.share)[before:]
        return digests

    def leave_to_main(self, alike: set[str]) -> None:
        for name in () if self.world.is_main else alike:
            for entry in self.entries[name]:
                del self.share[entry]


def _is_weight(slot: Slot) -> bool:
    return slot.trains or slot.info is not None or isinstance(slot.tensor, nn.Parameter)
