"""The prepared scheduler: the user's own object, which waits while its optimizer's steps are deferred."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.weak import WeakIdKeyDictionary

from shardwright.distributed.collect import mean
from shardwright.engines.libraries import inherits
from shardwright.step.optimizer import stepper_of
from shardwright.step.stepper import Stepper
from shardwright.step.window import Window
from shardwright.subclassing import prepared_class


@dataclass
class _LastCall:
    """The optimizer's counts when the scheduler was last called."""

    calls: int = 0
    steps: int = 0
    waited: bool = False


_last_calls: WeakIdKeyDictionary = WeakIdKeyDictionary()  # not in the scheduler, whose attributes are its state


def is_scheduler(thing: Any) -> bool:
    return isinstance(getattr(thing, "optimizer", None), Optimizer) and callable(getattr(thing, "step", None))


class PreparedScheduler:
    _unprepared: Any
    optimizer: Optimizer

    def step(self, *args: Any, **kwargs: Any) -> Any:
        stepper = _stepper(self)
        if stepper and _waits(self, stepper.window):
            return None
        if stepper and stepper.window.mesh.job.size > 1 and isinstance(self, ReduceLROnPlateau):
            if args:
                args = (mean(float(args[0])), *args[1:])
            elif "metrics" in kwargs:
                kwargs["metrics"] = mean(float(kwargs["metrics"]))
        if stepper and stepper.layout and inherits(self, "transformers", "AdafactorSchedule"):
            with _first_states(stepper):
                return super().step(*args, **kwargs)  # type: ignore[misc]
        return super().step(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self._unprepared,), vars(self)


@contextmanager
def _first_states(stepper: Stepper) -> Iterator[None]:
    """Shows every rank the numbers in the state of each group's first parameter, which one rank owns."""
    state, firsts = stepper.optimizer.state, [group["params"][0] for group in stepper.optimizer.param_groups]
    mine = [
        {name: float(value) for name, value in state.get(param, {}).items() if name in ("step", "RMS")}
        for param in firsts
    ]
    everyone = stepper.window.mesh.control.gather("AdafactorSchedule.step()", mine)
    before = {param: state[param] for param in firsts if param in state}
    for param, numbers in zip(firsts, zip(*everyone, strict=True), strict=True):
        state[param] = max(numbers, key=len)
    try:
        yield
    finally:
        for param in firsts:
            del state[param]
        state.update(before)


def _stepper(scheduler: Any) -> Stepper | None:
    optimizer = scheduler.optimizer
    return stepper_of(optimizer) or stepper_of(vars(optimizer).get("optimizer", optimizer))  # or accelerate's wrapper


def _waits(scheduler: object, window: Window) -> bool:
    """A scheduler that is called once a batch waits for real steps. One that is called once an epoch never waits."""
    last = _last_calls.get(scheduler) or _LastCall()
    if not window.waiting or window.is_due or window.epoch_end.has_ended_since_step():
        waits = False
    elif window.calls == last.calls:
        waits = last.waited
    elif window.calls == last.calls + 1:
        waits = True
    else:  # once for each batch that is split, or once an epoch
        waits = window.steps == last.steps and window.epoch_end.is_inside_epoch()
    _last_calls[scheduler] = _LastCall(window.calls, window.steps, waits)
    return waits


def prepare_scheduler(scheduler: Any) -> Any:
    if not isinstance(scheduler, PreparedScheduler):
        kind: Any = type(scheduler)
        scheduler.__class__ = prepared_class(PreparedScheduler, kind)
        if stepper := _stepper(scheduler):
            _last_calls[scheduler] = _LastCall(stepper.window.calls, stepper.window.steps)
    return scheduler
