"""The loss scale that fp16 needs."""

import weakref
from dataclasses import dataclass


@dataclass(eq=False)
class Scaler:
    """torch's schedule. It is shared, because one backward pass can feed several optimizers."""

    scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    good_steps: int = 0

    def get_scale(self) -> float:
        """As torch's, for scripts that log `accelerator.scaler`."""
        return self.scale

    def update(self, used: float, overflowed: bool) -> None:
        if used != self.scale:  # another optimizer has answered for this pass already
            return
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.scale *= self.backoff_factor
        elif self.good_steps >= self.growth_interval:
            self.scale, self.good_steps = self.scale * self.growth_factor, 0


_shared: "weakref.ref[Scaler] | None" = None


def shared_scaler() -> Scaler:
    """It lasts as long as an optimizer holds it."""
    global _shared
    scaler = current_scaler() or Scaler()
    _shared = weakref.ref(scaler)
    return scaler


def current_scaler() -> Scaler | None:
    return _shared() if _shared else None
