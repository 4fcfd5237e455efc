"""The prepared scheduler: the user's own object, which steps only after a real step of its optimizer."""

from typing import Any

from torch.optim import Optimizer

from shardwright.training.optimizer import prepared_class, stepper_of


def is_scheduler(thing: Any) -> bool:
    return isinstance(getattr(thing, "optimizer", None), Optimizer) and callable(getattr(thing, "step", None))


class PreparedScheduler:
    _unprepared: Any
    optimizer: Optimizer

    def step(self, *args: Any, **kwargs: Any) -> Any:
        stepper = stepper_of(self.optimizer)
        if stepper and stepper.window.waiting:
            return None
        return super().step(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self._unprepared,), vars(self)


def prepare_scheduler(scheduler: Any) -> Any:
    if not isinstance(scheduler, PreparedScheduler):
        kind: Any = type(scheduler)
        scheduler.__class__ = prepared_class(PreparedScheduler, kind)
    return scheduler
