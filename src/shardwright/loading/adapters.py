"""Gives peft's adapters the start that they would have had if the base's weights had been there first.

Most starts do not read the base, and each rank makes those from one seed. Those that do (DoRA, PiSSA, OLoRA) are made
by one rank for each layer, the ranks taking turns, and sent to the others. That shares out the decompositions, and
keeps two hosts from choosing other signs for the shards of one factor.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from shardwright.distributed.control import ControlChannel, digest
from shardwright.errors import ShardwrightError, listing
from shardwright.loading.files import Stored
from shardwright.loading.initialize import initialize
from shardwright.loading.peft_sites import find_sites
from shardwright.loading.replay import Group, Replay, Values, start_without_base
from shardwright.log import progress
from shardwright.nested import raw_bytes
from shardwright.paths import display_path
from shardwright.planning.plan import ModelPlan
from shardwright.planning.tensor_info import TensorInfo

Take = Callable[[TensorInfo, torch.Tensor], None]
_TOLERANCE = 0.02  # of the largest entry: the model may have been cast to 16 bits since peft adapted it


class AdapterStarts:
    """One model's adapters, on one rank."""

    def __init__(self, model: ModelPlan, control: ControlChannel) -> None:
        self.model, self.control = model, control
        self.warnings: list[str] = []

    @cached_property
    def groups(self) -> list[Group]:
        return _groups(self.model)

    @property
    def own_tensors(self) -> set[TensorInfo]:
        return {info for group in self.groups for info in group.own}

    def start(
        self, stored: dict[TensorInfo, Stored], blank: set[TensorInfo], fresh: set[TensorInfo], seed: int, take: Take
    ) -> None:
        """Hands `take` the whole value of each tensor that a start sets. Every rank calls it.

        `stored` are the tensors that the weights file holds, and `blank` those that rank 0 has no values for either.
        """
        starter, reading = _Starter(self.model, stored, blank, fresh, seed), []
        with self.control.propagating_errors("prepare()"):
            for group in filter(starter.is_affected, self.groups):
                values = starter.without_base(group)
                if values is None:
                    reading.append(group)
                for info, value in (values or {}).items():
                    take(info, value)
        # Values that the model has already are rank 0's, so it starts the groups that hold any.
        free = [group for group in reading if all(info in stored or info in blank for info in group.base + group.own)]
        turns = [[group] for group in reading if group not in free]
        turns += [free[first : first + self.control.size] for first in range(0, len(free), self.control.size)]
        total = sum(info.nbytes for group in reading for info in group.base)
        with progress("starting adapters", total, self.control.rank == 0) as advance:
            for groups in turns:
                self._take_turn(groups, starter, take)
                advance(sum(info.nbytes for group in groups for info in group.base))
        if starter.kept:
            self.warnings.append(
                f"the adapters of {listing(map(display_path, starter.kept), 2)} do not hold the start for their old "
                "base, so they keep their values, as trained ones should. To start them anew on the loaded weights, "
                "name their tensors with fresh=, or build the model on the meta device."
            )

    def _take_turn(self, groups: list[Group], starter: "_Starter", take: Take) -> None:
        """Rank n starts the nth group, and then each sends what it made."""
        control, mine = self.control, {}
        with control.propagating_errors("prepare()"):
            if control.rank < len(groups):
                made = starter.with_base(groups[control.rank])
                mine = {info: value.to(info.dtype).contiguous() for info, value in made.items()}
        for source, group in enumerate(groups):
            tensors, values = group.base + group.own, {}
            for index in control.broadcast([index for index, info in enumerate(tensors) if info in mine], source):
                info = tensors[index]
                values[info] = mine.pop(info) if source == control.rank else _empty(info)
                if control.size > 1:
                    dist.broadcast(raw_bytes(values[info]), source, control.group)
            with control.propagating_errors("prepare()"):
                for info, value in values.items():
                    take(info, value)


def _empty(info: TensorInfo) -> torch.Tensor:
    return torch.empty(info.shape, dtype=info.dtype, device="cpu")


def _groups(model: ModelPlan) -> list[Group]:
    sites = find_sites(model.survey)
    if not sites:
        return []
    infos = {id(info.tensor): info for info in model.tensors}
    infos |= {stray: infos[id(tied)] for stray, tied in model.survey.untied.items()}
    groups: list[Group] = []
    by_base: dict[TensorInfo, Group] = {}
    for site in sites:
        group = Group(site, infos)
        if earlier := next((by_base[info] for info in group.base if info in by_base), None):
            earlier.add(group)
        else:
            groups.append(group)
        by_base |= dict.fromkeys(group.base, earlier or group)
    return groups


class _Starter:
    """Decides which tensors of a group get new values, and makes those."""

    def __init__(
        self,
        model: ModelPlan,
        stored: dict[TensorInfo, Stored],
        blank: set[TensorInfo],
        fresh: set[TensorInfo],
        seed: int,
    ) -> None:
        self.model, self.stored, self.blank, self.fresh, self.seed = model, stored, blank, fresh, seed
        self.kept: list[str] = []  # the FQNs of sites that keep values which were made for another base

    def is_affected(self, group: Group) -> bool:
        """A file that holds the adapters holds their base as they need it, and `initialize` covers plain LoRA."""
        if all(site.is_plain_lora for site in group.sites) or any(info.format.moves_itself for info in group.base):
            return False
        if not self.blank.isdisjoint(group.own):
            return True
        return not all(self._saved(group)) and any(map(self._is_replaced, group.base))

    def _saved(self, group: Group) -> list[bool]:
        """Returns, for each own tensor that a state dict would hold, whether the weights file does."""
        return [info in self.stored for info in group.own if info.fqns and not info.hidden]

    def _is_replaced(self, info: TensorInfo) -> bool:
        return info in self.stored or info in self.blank

    def without_base(self, group: Group) -> Values | None:
        """Returns the values of the blank own tensors, or None if they cannot be made without the base's."""
        if any(site.shares_state for site in group.sites):
            raise group.refusal("peft makes a part of it for all layers at once")
        values = start_without_base(group, self.seed)
        if values is not None:
            values = {info: values[info] for info in group.own if info in self.blank}
        elif any(saved := self._saved(group)) and not all(saved):
            raise group.refusal("the weights file holds only a part of it")
        for site in group.sites:
            if site.obstacle and (values is None or values):
                raise group.refusal(site.obstacle)
        return values

    def with_base(self, group: Group) -> Values:
        """Returns the values of the tensors that the start sets, which may be those of the base."""
        base = {info: self._base_value(info) for info in group.base}
        replay = self._replay(group, base)
        start = replay.values()
        changed = [info for info in group.base if info in start and not torch.equal(start[info], base[info])]
        if changed and (any(info in self.stored for info in group.own) or not all(map(self._is_replaced, changed))):
            raise group.refusal("it changes its base, which may have been changed once already")
        held = {
            info: info.tensor.detach().cpu()
            for info in group.own
            if info not in self.stored and info not in self.blank and info not in self.fresh
        }
        if held:
            for info in self._stale(group, held, start, bool(changed)):
                del held[info]
            replay.keep(held)
            start = replay.values()
        wanted = changed + [info for info in group.own if info not in held and info not in self.stored]
        return {info: base[info] for info in group.base if info in self.blank} | {info: start[info] for info in wanted}

    def _base_value(self, info: TensorInfo) -> torch.Tensor:
        if info in self.stored:
            return self.stored[info].read().to(info.tensor.dtype)
        if info not in self.blank:
            return info.tensor.detach().cpu()
        made: Values = {}
        initialize(self.model, [info], digest((self.seed, info.fqn)), made.__setitem__)
        return made[info]

    def _replay(self, group: Group, base: Values) -> Replay:
        try:
            return Replay(group, {info: value.clone() for info, value in base.items()}, self.seed)
        except ShardwrightError:
            raise
        except Exception as error:
            raise group.refusal(f"peft raised {error!r}") from error

    def _stale(self, group: Group, held: Values, start: Values, changes_base: bool) -> list[TensorInfo]:
        """Returns the tensors that still hold what peft computed from the base that is being replaced.

        An adapter that holds anything else was trained or loaded, and none of its tensors is stale.
        """
        if any(info.tensor.is_meta for info in group.base):
            return []
        old = {info: info.tensor.detach().cpu() for info in group.base}
        if changes_base and all(torch.equal(old[info], start[info]) for info in group.base):
            return []
        if all(site.is_pissa for site in group.sites):
            if all(_holds_pissa_start(site.module) for site in group.sites):
                return list(held)
        else:
            replay = self._replay(group, self._before_start(group, old) if changes_base else old)
            before = replay.values()
            dependent = [info for info in held if not torch.equal(before[info], start[info])]
            replay.keep({info: value for info, value in held.items() if info not in dependent})
            before = replay.values()
            if all(_is_near(held[info].abs(), before[info].abs()) for info in dependent):  # a factor's signs are free
                return dependent
        self.kept.append(group.sites[0].fqn)
        return []

    @staticmethod
    def _before_start(group: Group, old: Values) -> Values:
        """Returns the old base with what the adapters took out of it put back."""
        restored = dict(old)
        for site in group.sites:
            layer: Any = site.module
            for name in getattr(layer, "lora_A", ()):
                info = group.infos[id(layer.get_base_layer().weight)]
                restored[info] = restored[info] + layer.get_delta_weight(name).to(restored[info])
        return restored


def _is_near(value: torch.Tensor, expected: torch.Tensor) -> bool:
    value, expected = value.double(), expected.double()
    return not value.numel() or bool((value - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _holds_pissa_start(layer: Any) -> bool:
    """PiSSA's residual is orthogonal to a factor, also after a randomized SVD, which cannot be repeated to compare."""
    residual = layer.get_base_layer().weight.float()
    residual = residual.T if layer.fan_in_fan_out else residual
    for name in layer.lora_A:
        first, second = layer.lora_A[name].weight.float(), layer.lora_B[name].weight.float()
        # Each is about the residual's norm for a factor that has nothing to do with it.
        left = (second.T @ residual).norm() / second.norm() * len(second) ** 0.5
        right = (residual @ first.T).norm() / first.norm() * first.shape[1] ** 0.5
        if not min(left, right) <= _TOLERANCE * residual.norm():
            return False
    return True
