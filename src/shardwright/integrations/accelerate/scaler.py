"""`accelerator.scaler`, for scripts that write their own checkpoints and keep its state in them."""

from collections.abc import Mapping
from typing import Any

from shardwright._compat.accelerate_checkpoints import GOOD_STEPS, good_steps_in
from shardwright.step.scaler import Scaler

SCHEDULE = ("growth_factor", "backoff_factor", "growth_interval")


class LossScaler(Scaler):
    """Our loss scale, with a state dict that `torch.amp.GradScaler` reads and writes too."""

    def is_enabled(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("scale", *SCHEDULE)} | {GOOD_STEPS: self.good_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in ("scale", *SCHEDULE)}, good_steps=good_steps_in(state))
