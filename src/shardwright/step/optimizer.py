"""The prepared optimizer: the user's own object, whose class gains a step that means the same on every engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

from shardwright._compat.optimizers import STEP_WAS_CALLED, mark_as_wrapped
from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor, tensors_in
from shardwright.step.stepper import Stepper

_LAYOUT = "shardwright_layout"


class _Fallback:
    """An attribute that gives way to one of the instance's. `__getattr__` would slow every lookup of a step."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Any, _kind: type | None = None) -> Any:
        if optimizer is None:
            return self
        stepper: Stepper = optimizer._stepper
        if self.name != "state":
            return getattr(stepper.window, self.name)
        if not (stepper.call and stepper.call.is_watching):
            raise AttributeError(f"{type(optimizer).__name__!r} object has no attribute 'state'")
        stepper.call.expose()
        return vars(optimizer)["state"]


class PreparedOptimizer:
    """Mixed into the class of a prepared optimizer. It adds `will_step`, `stepped`, `steps` and `grad_norm`."""

    _unprepared: Any
    _stepper: Stepper

    def __init_subclass__(cls, **settings: Any) -> None:
        super().__init_subclass__(**settings)
        for name in ("will_step", "stepped", "steps", "grad_norm", "state"):
            if not hasattr(cls, name):  # an optimizer's own attribute of the same name is left alone
                setattr(cls, name, _Fallback(name))

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        self.__dict__[STEP_WAS_CALLED] = True
        stepper = self._stepper
        return stepper.step(stepper.patch or MethodType(self._unprepared.step, self), closure, args, kwargs)

    mark_as_wrapped(step)  # torch's hooks already wrap the inner step, and so run on real steps alone

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._stepper.call:
            with self._stepper.call.paused():
                PreparedOptimizer.zero_grad(self, set_to_none)
        elif self._stepper.zero_grad(set_to_none):
            if set_to_none:  # some optimizers take no such argument
                self._unprepared.zero_grad(self)
            else:
                self._unprepared.zero_grad(self, set_to_none=False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        stepper = self._stepper
        with stepper.outside_methods():
            super().add_param_group(param_group)  # type: ignore[misc]
            try:
                stepper.bind(stepper.optimizer)
            except ShardwrightError:
                stepper.optimizer.param_groups.pop()
                raise

    def state_dict(self) -> dict[str, Any]:
        with self._stepper.outside_methods():
            state, layout = super().state_dict(), self._stepper.layout  # type: ignore[misc]
        return {**state, _LAYOUT: layout} if layout else state

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        stepper = self._stepper
        saved, layout = state_dict.get(_LAYOUT), stepper.layout
        if saved not in (None, layout, stepper.shard_layout):
            raise ShardwrightError(
                f"this optimizer state is the part of {saved}, and cannot be loaded into {layout or 'a whole one'}.",
                "Use sw.save() and sw.load(), which carry state between ranks and engines.",
            )
        whole = {name: value for name, value in state_dict.items() if name != _LAYOUT}
        has_dtensors = bool(stepper.owners) and any(map(is_dtensor, tensors_in(whole, objects=True)))
        if stepper.owners and saved is None and not has_dtensors:
            whole = stepper.owners.without_others_state(whole)
        with stepper.outside_methods():
            super().load_state_dict(whole, *args, **kwargs)  # type: ignore[misc]
            stepper.conform(has_plain_shards=saved not in (None, layout) and not has_dtensors)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self._unprepared,), self._unprepared.__getstate__(self)


def state_placement(optimizer: Any) -> AbstractContextManager[None]:
    """Returns a context in which `optim_spec` and `optim_shard` describe this optimizer's state."""
    stepper = stepper_of(optimizer)
    return stepper.owners.placed() if stepper else nullcontext()


def stepper_of(optimizer: Any) -> Stepper | None:
    """Returns what takes the steps of a prepared optimizer, or None for any other."""
    return vars(optimizer).get("_stepper")
