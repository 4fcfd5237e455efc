"""The closure that an optimizer is given in place of the script's."""

from collections.abc import Callable
from typing import Any

import torch

from shardwright.distributed.collect import mean
from shardwright.errors import ShardwrightError
from shardwright.step.window import Window


class Closure:
    """Wraps the script's closure, so that each call leaves the gradients of a step and returns the ranks' mean loss."""

    def __init__(self, closure: Callable[[], Any], window: Window, finish_gradients: Callable[[], None]) -> None:
        self.closure, self.window, self.finish_gradients = closure, window, finish_gradients
        self.calls = 0
        self.own_loss: Any = None
        self.mean_loss: Any = None

    def evaluate(self) -> None:
        """Runs the script's closure."""
        window = self.window
        passes, earlier = window.count_passes(), self.calls or window.unstepped is not None
        self.calls += 1
        with torch.enable_grad():
            self.own_loss = self.mean_loss = self.closure()
        made_backward = window.count_passes() != passes
        if made_backward and earlier and (window.size > 1 or window.scaler):
            raise ShardwrightError(
                "the optimizer computes gradients several times a step, through its closure.",
                "It cannot be used with accumulate= or precision='fp16'.",
            )

    def __call__(self) -> Any:
        self.evaluate()
        self.finish_gradients()
        if self.window.mesh.job.size > 1 and isinstance(self.own_loss, (torch.Tensor, float)):
            self.mean_loss = mean(self.own_loss)  # or the ranks' line searches would part ways
        return self.mean_loss

    def result_for_script(self, result: Any) -> Any:
        """An optimizer that evaluates once returns that loss, and the script expects this rank's own."""
        return self.own_loss if self.calls == 1 and (result is None or result is self.mean_loss) else result
