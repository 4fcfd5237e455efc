"""The loss scale that fp16 needs. Each optimizer's window holds one, which the optimizers of one model share."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(eq=False)
class Scaler:
    """Follows `torch.amp.GradScaler`'s schedule. Unlike that, it leaves unscaling to the owner of gradient state."""

    scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    good_steps: int = 0

    def get_scale(self) -> float:
        """Returns the scale, as torch's does, for scripts that log `accelerator.scaler`."""
        return self.scale

    def update(self, used: float, overflowed: bool) -> None:
        if used != self.scale:  # another optimizer has answered for this pass already
            return
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale *= self.backoff_factor
        elif self.good_steps >= self.growth_interval:
            self.scale, self.good_steps = self.scale * self.growth_factor, 0


def common_scale(scalers: Collection[Scaler]) -> float:
    """Returns the scale for a loss that feeds all these optimizers. They all go on from the most cautious one's."""
    if not scalers:
        return 1.0
    scale, good_steps = min((scaler.scale, scaler.good_steps) for scaler in scalers)
    for scaler in scalers:
        scaler.scale, scaler.good_steps = scale, good_steps
    return scale
