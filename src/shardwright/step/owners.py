"""Runs an optimizer that is not known to be elementwise under FSDP, on whole tensors.

- A parameter's *owner* is the one rank, among those that split it, that steps it and keeps its optimizer state.
- Its *stand-in* is the plain parameter that the optimizer holds during a step. The owner's is *filled* with the whole
  weight and gradient for that time. Otherwise it is a *placeholder*, which has the shape and takes no memory.
- A parameter that is not split, such as a scalar, is filled and stepped on every rank.

The shards are the truth: they are sent to the owners before each step, and written afterwards.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright._compat.optimizers import with_hooks_outside
from shardwright.distributed import rng
from shardwright.distributed.control import digest
from shardwright.distributed.device import CPU
from shardwright.distributed.sharding import Owned, ShardSpec
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.errors import ShardwrightError
from shardwright.nested import local_tensor, map_tensors
from shardwright.planning.optimizers import OptimizerRequirements, requirements_of
from shardwright.planning.owners import choose_owners, fill_buckets
from shardwright.planning.trial import placeholder_for, samples
from shardwright.step import identities
from shardwright.step.edit_guard import refusing_edits
from shardwright.step.exchange import Parcel, from_owners, to_owners
from shardwright.step.sharded_state import from_dtensors, from_plain_shards

_MEMBERS: tuple[str, ...] = ("params", "param_names")  # the entries of a group that list its tensors


@dataclass(eq=False, kw_only=True)
class Slot:
    """One parameter of the optimizer."""

    info: ParamInfo
    group: int
    owner: int | None  # among the ranks that split it; None if it is not split
    stand_in: nn.Parameter
    placeholder: torch.Tensor  # the stand-in's `.data` while it is not filled
    is_stepped: bool  # or else it is frozen, and the optimizer would skip it

    @property
    def is_mine(self) -> bool:
        return self.owner in (None, self.info.spec.shards.rank)

    @property
    def state_spec(self) -> ShardSpec:
        spec = self.info.spec
        if self.owner is None:
            return spec
        return Owned(shape=spec.shape, shards=spec.shards, replicas=spec.replicas, owner=self.owner)

    def weight(self) -> torch.Tensor:
        return self.info.engine.local_shard(self.info)

    def gradient(self) -> torch.Tensor | None:
        return self.info.engine.gradient(self.info)


Bucket = list[Slot]  # tensors that travel together
_Closure = Callable[[], Any] | None


class Owners:
    """The slots of one optimizer. It has none if the optimizer steps shards."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.slots: dict[ParamInfo, Slot] = {}
        self.buckets: list[Bucket] = []
        self.requirements: dict[int, OptimizerRequirements] = {}  # by group
        self.stand_ins: dict[int, torch.Tensor] = {}  # by the id of each tensor that has been the parameter
        self.is_audited = False  # the step under way
        self.steps = 0  # that the optimizer has taken
        self.on_shards = False  # it has been bound to FSDP's parameters without owners, which cannot change

    def __bool__(self) -> bool:
        return bool(self.slots)

    # Choosing the owners

    def refresh(self, replaced: Mapping[ParamInfo, torch.Tensor]) -> None:
        """Gives owners to the parameters that have none. `replaced` has the tensors that it held before FSDP's."""
        held = {number: infos for number, group in enumerate(self.optimizer.param_groups) if (infos := _of_fsdp(group))}
        if self.on_shards or not held:
            return
        self.requirements = {
            number: requirements_of(self.optimizer, self.optimizer.param_groups[number], infos[0].engine.mesh.device)
            for number, infos in held.items()
        }
        if not self.slots and not all(each.takes_owners for each in self.requirements.values()):
            self.on_shards = True
            return
        slots: dict[ParamInfo, Slot] = {}
        for number, infos in held.items():
            # Group by group, so that one which is added later gets the owners that it would have had from the start.
            self._add(number, [info for info in dict.fromkeys(infos) if info not in self.slots])
            for info in infos:
                slots[info] = self.slots[info]
                slots[info].group = number
        self.slots, self.buckets = slots, _buckets([slot for slot in slots.values() if slot.is_stepped])
        for info, slot in slots.items():
            self.stand_ins[id(info.tensor)] = slot.stand_in
            if info in replaced:
                self.stand_ins[id(replaced[info])] = slot.stand_in
                weakref.finalize(replaced[info], _forget, weakref.ref(self), id(replaced[info]))
        identities.add_to_lookups(self.optimizer, self.stand_ins)
        identities.follow_overrides(self.optimizer, self.stand_ins)

    def _add(self, group: int, infos: list[ParamInfo]) -> None:
        skips_frozen = self.requirements[group].skips_placeholders

        def is_stepped(info: ParamInfo) -> bool:
            return info.trains or (not skips_frozen and info.dtype.is_floating_point and not info.format.library_owned)

        owners: dict[ParamInfo, int] = {}
        for kind in dict.fromkeys(_kind(info) for info in infos if info.spec.shards.size > 1):
            alike = [info for info in infos if _kind(info) == kind]
            loads = [0] * alike[0].spec.shards.size
            for slot in self.slots.values():
                if slot.is_stepped and slot.owner is not None and _kind(slot.info) == kind:
                    loads[slot.owner] += slot.info.shape.numel()
            sizes = [info.shape.numel() if is_stepped(info) else 0 for info in alike]
            owners.update(zip(alike, choose_owners(sizes, loads), strict=True))
        for info in infos:
            home = CPU if info.engine.options.offload == "optimizer" else local_tensor(info.tensor).device
            with torch.inference_mode(False):
                stand_in = placeholder_for(info.shape, info.dtype, home)
            self.slots[info] = Slot(
                info=info,
                group=group,
                owner=owners.get(info),
                stand_in=stand_in,
                placeholder=stand_in.data,
                is_stepped=is_stepped(info),
            )

    @property
    def layout(self) -> str:
        """Tells these owners from any others."""
        return f"{digest([slot.owner for slot in self.slots.values()]):x}"[-6:]

    # The state

    @contextmanager
    def placed(self) -> Iterator[None]:
        """Has the parameters' records describe this optimizer's state. Another may hold them too, and step shards."""
        before = [(info, info.optim_spec, info.optim_shard) for info in self.slots]
        for info, slot in self.slots.items():
            info.optim_spec, info.optim_shard = slot.state_spec, slot.stand_in if slot.is_mine else None
        try:
            yield
        finally:
            for info, spec, optim_shard in before:
                info.optim_spec, info.optim_shard = spec, optim_shard

    def gather_state(self, has_plain_shards: bool = False) -> None:
        """Takes state that was made on shards to the owners. Where there is any, all ranks call it."""
        state = self.optimizer.state
        for info, slot in self.slots.items():
            join = from_plain_shards if has_plain_shards and slot.owner is not None else from_dtensors
            whole = join(state.pop(info.tensor, {}), info)
            if whole and slot.is_mine:
                state[info.tensor] = whole

    def without_others_state(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Returns a whole optimizer's state dict without other owners' state, which torch would move to the device."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        others = {key for key, param in zip(keys, params, strict=False) if (s := self.slot_of(param)) and not s.is_mine}
        return {**state_dict, "state": {key: value for key, value in state_dict["state"].items() if key not in others}}

    def slot_of(self, param: torch.Tensor) -> Slot | None:
        info = param_info_of(param)
        return None if info is None else self.slots.get(info)

    def with_parameters(self, result: Any, method: str) -> Any:
        """Returns what a method of the optimizer has returned, with the model's parameters in place of stand-ins."""
        params = {id(slot.stand_in): info.tensor for info, slot in self.slots.items()}
        mapped = map_tensors(result, lambda tensor: params.get(id(tensor), tensor))
        if mapped is not result and not all(each.skips_placeholders for each in self.requirements.values()):
            raise ShardwrightError(
                f"{type(self.optimizer).__name__}.{method}() returns parameters, and saw only this rank's own.",
                "Take them from the model, or from the optimizer's param_groups.",
            )
        return mapped

    # The step

    def around(self, inner: Callable[..., Any], is_patched: bool, has_closure: bool) -> Callable[..., Any]:
        """Returns the optimizer's step, taken on whole tensors. Its hooks run once, and see the model's parameters."""
        # Only of a known class do we know that it calls its closure once, before all else.
        in_buckets = not is_patched and all(
            each.divisible and (each.known == "per-tensor" or not has_closure) for each in self.requirements.values()
        )

        def step(*args: Any, **kwargs: Any) -> Any:
            closure, args = (args[0], args[1:]) if has_closure else (None, args)
            return (self._step_in_buckets if in_buckets else self._step_at_once)(inner, closure, args, kwargs)

        return with_hooks_outside(self.optimizer, step)

    def _step_in_buckets(self, inner: Callable[..., Any], closure: _Closure, args: Any, kwargs: Any) -> Any:
        """Calls the step once for each bucket, so that an owner holds one bucket's whole tensors at a time."""
        loss = None if closure is None else closure()
        buckets = [[slot for slot in bucket if slot.gradient() is not None] for bucket in self.buckets]
        buckets = [bucket for bucket in buckets if bucket]
        first = 2 if buckets and buckets[0][0].owner is None else 1  # tensors that are not split take no room
        with self.whole(buckets[:first]):
            result = inner(*args, **kwargs)
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        with _without_gradients([param for param in params if not self.slot_of(param)]):  # they have had their step
            for bucket in buckets[first:]:
                with self.whole([bucket]):
                    inner(*args, **kwargs)
        return result if closure is None else loss

    def _step_at_once(self, inner: Callable[..., Any], closure: _Closure, args: Any, kwargs: Any) -> Any:
        """Calls the step once, since it may count its calls. An owner holds all its whole tensors at one time."""
        with ExitStack() as stack:
            if closure is not None:

                def on_shards() -> Any:
                    stack.close()
                    loss = closure()
                    stack.enter_context(self.whole(self.buckets))
                    return loss

                args = (on_shards, *args)
            stack.enter_context(self.whole(self.buckets))
            return inner(*args, **kwargs)

    @contextmanager
    def whole(self, buckets: list[Bucket], in_step: bool = True) -> Iterator[None]:
        """Has the optimizer hold the stand-ins, with those of these buckets filled. All ranks enter it."""
        slots = [slot for bucket in buckets for slot in bucket]
        try:
            for bucket in buckets:
                _fill(bucket)
            filled = [slot for slot in slots if slot.stand_in.grad is not None]
            split = [slot.info for slot in slots if slot.owner is not None]
            identities.follow_overrides(self.optimizer, self.stand_ins)
            with (
                refusing_edits(split, type(self.optimizer).__name__, by_value=self.is_audited or not in_step),
                self._holding_stand_ins(slots, in_step),
                identities.in_lists(self.optimizer, self.stand_ins),
                self._drawing_apart(slots),
            ):
                yield
            dropped = self._dropped(slots, filled, in_step)
            changes_gradients = not in_step or any(each.changes_gradients for each in self.requirements.values())
            for slot in dropped:
                slot.info.engine.clear_gradients([slot.info])
            for bucket in buckets:
                _write_back(bucket, changes_gradients)
                _empty(bucket)
        finally:
            _empty(slots)

    @contextmanager
    def _drawing_apart(self, slots: list[Slot]) -> Iterator[None]:
        """Ranks that share a batch must keep equal random streams, which an owner's draws would part."""
        mesh = next((slot.info.engine.mesh for slot in slots if slot.info.spec.is_sharded), None)
        if mesh is None or mesh.batch.size == 1:
            yield
            return
        shared = rng.capture(mesh.device)
        rng.seed_everything(digest((torch.initial_seed(), self.steps, [slot.info.fqn for slot in slots])))
        try:
            yield
        finally:
            rng.restore(shared, mesh.device)

    @contextmanager
    def _holding_stand_ins(self, filled: list[Slot], in_step: bool) -> Iterator[None]:
        optimizer = self.optimizer
        groups, state = optimizer.param_groups, optimizer.state
        before = [{name: group[name] for name in _MEMBERS if name in group} for group in groups]
        mine = {slot.info.tensor: slot.stand_in for slot in self.slots.values() if slot.is_mine}
        theirs: dict[Any, torch.Tensor] = {stand_in: param for param, stand_in in mine.items()}
        optimizer.state = defaultdict(dict, {mine.get(key, key): value for key, value in state.items()})
        busy = {slot.group for slot in filled if slot.is_mine and slot.gradient() is not None}
        idle = {slot.group for slot in filled if slot.gradient() is not None} - busy
        for number, requirements in self.requirements.items():
            self._swap_members(groups[number], requirements, number in idle and in_step)
        held = {param for group in groups for param in group["params"]}
        discarded = held - theirs.keys() - {param for members in before for param in members["params"]}
        try:
            yield
        finally:
            stepped, optimizer.state = optimizer.state, state
            state.clear()
            state.update({theirs.get(key, key): value for key, value in stepped.items() if key not in discarded})
            for group, members in zip(groups, before, strict=True):
                group.update(members)

    def _swap_members(self, group: dict[str, Any], requirements: OptimizerRequirements, is_idle: bool) -> None:
        """Placeholders keep each tensor at its place in the group, for an optimizer that skips them."""
        places, members = [], []
        for place, param in enumerate(group["params"]):
            slot = self.slot_of(param)
            if slot is None or requirements.skips_placeholders or (slot.is_mine and slot.is_stepped):
                places.append(place)
                members.append(slot.stand_in if slot else param)
        if is_idle and not requirements.can_idle:  # a step on a spare tensor keeps the group as it is on other ranks
            like = next(slot.stand_in for param in group["params"] if (slot := self.slot_of(param)))
            values = samples()
            spare = nn.Parameter(next(values).to(like))
            spare.grad = next(values).to(like)
            requirements.trials[0].seed.plant(self.optimizer, spare)
            places.append(0)
            members.append(spare)
        group["params"] = members
        if "param_names" in group:
            group["param_names"] = [group["param_names"][place] for place in places]

    def _dropped(self, slots: list[Slot], filled: list[Slot], in_step: bool) -> list[Slot]:
        """Returns the slots whose gradient the optimizer has set to None. For a step, the trial has shown that."""
        if in_step:
            return [slot for slot in slots if self.requirements[slot.group].drops_gradients]
        mine = {slot for slot in filled if slot.stand_in.grad is None}
        control = next(iter(self.slots)).engine.mesh.control
        flags = control.all_max([int(slot in mine) for slot in slots])
        return [slot for slot, flag in zip(slots, flags, strict=True) if flag]


def _forget(reference: "weakref.ref[Owners]", key: int) -> None:
    """Drops the id of a tensor that is gone, since another object may get it."""
    if (owners := reference()) is not None:
        owners.stand_ins.pop(key, None)


def _kind(info: ParamInfo) -> tuple[int, bool]:
    """Vectors are dealt out apart from matrices, since a factored optimizer keeps far more state for their size."""
    return info.spec.shards.size, len(info.shape) > 1


def _of_fsdp(group: dict[str, Any]) -> list[ParamInfo]:
    infos = (param_info_of(param) for param in group["params"])
    return [info for info in infos if info and info.engine.capabilities.uses_dtensors]


def _buckets(slots: list[Slot]) -> list[Bucket]:
    """A bucket's tensors lie alike, on the same ranks. Those that are not split need no exchange."""
    kinds: dict[object, list[Slot]] = {}
    for slot in slots:
        info = slot.info
        kinds.setdefault(None if slot.owner is None else (info.engine, info.dtype, info.spec.shards.size), []).append(
            slot
        )
    buckets = [kinds.pop(None)] if None in kinds else []
    for alike in kinds.values():
        sizes, owners = [slot.info.nbytes for slot in alike], [slot.owner or 0 for slot in alike]
        numbers = fill_buckets(sizes, owners, alike[0].info.spec.shards.size)
        buckets += [[alike[index] for index in indexes] for indexes in numbers]
    return buckets


def _parcels(shards: Mapping[Slot, torch.Tensor]) -> list[Parcel]:
    return [Parcel(spec=slot.info.spec, owner=slot.owner or 0, shard=shard) for slot, shard in shards.items()]


def _gradients(bucket: Bucket) -> dict[Slot, torch.Tensor]:
    return {slot: gradient for slot in bucket if (gradient := slot.gradient()) is not None}


def _fetch(shards: Mapping[Slot, torch.Tensor]) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    """Yields the stand-ins that this rank owns, each with the full tensor of these shards."""
    first = next(iter(shards))
    if first.owner is None:
        wholes = [shard.to(slot.placeholder.device) for slot, shard in shards.items()]
    else:
        wholes = to_owners(_parcels(shards), first.info.engine.mesh.device, first.placeholder.device)
    return zip([slot.stand_in for slot in shards if slot.is_mine], wholes, strict=True)


def _send(shards: Mapping[Slot, torch.Tensor], wholes: list[torch.Tensor]) -> None:
    first = next(iter(shards))
    if first.owner is not None:
        from_owners(_parcels(shards), wholes, first.info.engine.mesh.device)
        return
    for shard, whole in zip(shards.values(), wholes, strict=True):
        if not (whole.device == shard.device and whole.data_ptr() == shard.data_ptr()):
            shard.copy_(whole)


@torch.no_grad()
def _fill(bucket: Bucket) -> None:
    for stand_in, whole in _fetch({slot: slot.weight() for slot in bucket}):
        stand_in.data = whole
    if gradients := _gradients(bucket):
        for stand_in, whole in _fetch(gradients):
            stand_in.grad = whole.to(stand_in.dtype)
    for slot in bucket:
        param = slot.info.tensor
        slot.stand_in.requires_grad_(param.requires_grad)
        vars(slot.stand_in).update({name: value for name, value in vars(param).items() if name[0] != "_"})


@torch.no_grad()
def _write_back(bucket: Bucket, with_gradients: bool) -> None:
    _send({slot: slot.weight() for slot in bucket}, [slot.stand_in.data for slot in bucket if slot.is_mine])
    if with_gradients and (gradients := _gradients(bucket)):
        mine = [slot.stand_in for slot in gradients if slot.is_mine]
        _send(gradients, [torch.zeros_like(each) if each.grad is None else each.grad for each in mine])


def _empty(slots: list[Slot]) -> None:
    for slot in slots:
        slot.stand_in.grad = None
        slot.stand_in.data = slot.placeholder


@contextmanager
def _without_gradients(params: list[torch.Tensor]) -> Iterator[None]:
    gradients = [param.grad for param in params]
    for param in params:
        param.grad = None
    try:
        yield
    finally:
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
