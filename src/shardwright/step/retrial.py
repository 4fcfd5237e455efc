"""Tries an unknown optimizer again when it may have changed its ways, since the trial at `prepare` saw it as it was."""

from typing import Any

from torch.optim import Optimizer

from shardwright.distributed.same_batch import is_due
from shardwright.engines.base import param_info_of
from shardwright.planning.optimizers import plain_settings, requirements_of
from shardwright.planning.suitability import optimizer_obstacle, other_engines, refusal
from shardwright.step.owners import Owners

_RATES = ("lr", "initial_lr")
_FIRST_AUDIT = 16  # the trial at `prepare` has taken about so many steps


class Retrial:
    """A trial is due when the script has switched a setting, and on flat shards also at audited steps."""

    def __init__(self, optimizer: Optimizer, owners: Owners, on_flat_shards: bool) -> None:
        self.optimizer, self.owners, self.on_flat_shards = optimizer, owners, on_flat_shards
        self.passed = {self._outline()}
        self.after_step = self._outline()

    def before_step(self, steps: int) -> None:
        is_audited = self.on_flat_shards and steps >= _FIRST_AUDIT and is_due(steps)
        outline = self._outline()
        if is_audited or (outline != self.after_step and outline not in self.passed):
            self._try_again()
            self.passed.add(outline)

    def note_step(self) -> None:
        """What the step itself changes, the long trial has seen."""
        self.after_step = self._outline()

    def _outline(self) -> str:
        tables = [plain_settings(self.optimizer, group) for group in (None, *self.optimizer.param_groups)]
        return repr([{name: _rough(value) for name, value in table.items() if name not in _RATES} for table in tables])

    def _try_again(self) -> None:
        afresh = True
        for number, group in enumerate(self.optimizer.param_groups):
            infos = [info for param in group["params"] if (info := param_info_of(param))]
            for engine, info in {info.engine: info for info in reversed(infos)}.items():
                if not engine.capabilities.shards_optimizer:
                    continue
                requirements, afresh = requirements_of(self.optimizer, group, engine.mesh.device, afresh), False
                capabilities, by_owners = engine.capabilities, info in self.owners.slots
                if why := optimizer_obstacle(requirements, info.path, capabilities, engine.options.offload, by_owners):
                    fix = other_engines(requirements, engine.mesh)
                    raise refusal(capabilities, f"with its present settings, {why}", fix)
                if by_owners:
                    self.owners.requirements[number] = requirements


def _rough(value: Any) -> Any:
    """A number that a schedule moves at every step must not cause a trial at every step."""
    if isinstance(value, float):
        return bool(value)
    return value.bit_length() if isinstance(value, int) else value
