"""The prepared optimizer: the user's own object, whose class gains a step that means the same on every engine."""

from collections.abc import Callable
from typing import Any

from shardwright._compat.optimizers import STEP_WAS_CALLED, mark_as_wrapped
from shardwright.errors import ShardwrightError
from shardwright.step import optim_shards
from shardwright.step.stepper import Stepper

_LAYOUT = "shardwright_layout"


class PreparedOptimizer:
    """Mixed into the class of a prepared optimizer. It adds `will_step`, `stepped`, `steps` and `grad_norm`."""

    _unprepared: Any
    _stepper: Stepper

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        vars(self)[STEP_WAS_CALLED] = True
        return self._stepper.step(self._stepper.patch or super().step, closure, args, kwargs)  # type: ignore[misc]

    mark_as_wrapped(step)  # torch's hooks already wrap the inner step, and so run on real steps alone

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._stepper.zero_grad(set_to_none):
            inner = super().zero_grad  # type: ignore[misc]
            if set_to_none:  # some optimizers take no such argument
                inner()
            else:
                inner(set_to_none=False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)  # type: ignore[misc]
        self._stepper.bind(self._stepper.optimizer)

    def state_dict(self) -> dict[str, Any]:
        state, layout = super().state_dict(), self._stepper.layout  # type: ignore[misc]
        return {**state, _LAYOUT: layout} if layout else state

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        saved, layout = state_dict.get(_LAYOUT), self._stepper.layout
        if saved is not None and saved != layout:
            raise ShardwrightError(
                f"this optimizer state is the part of {saved}, and cannot be loaded into {layout or 'a whole one'}.",
                "Use sw.save() and sw.load(), which carry state between ranks and engines.",
            )
        whole = {name: value for name, value in state_dict.items() if name != _LAYOUT}
        super().load_state_dict(whole, *args, **kwargs)  # type: ignore[misc]
        optim_shards.conform(self._stepper.optimizer)

    def __getattr__(self, name: str) -> Any:
        """Here and not in properties, so that an optimizer's own attribute of the same name is left alone."""
        if name in ("will_step", "stepped", "steps", "grad_norm"):
            return getattr(self._stepper.window, name)
        if hasattr(super(), "__getattr__"):
            return super().__getattr__(name)  # type: ignore[misc]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self._unprepared,), self._unprepared.__getstate__(self)


def stepper_of(optimizer: Any) -> Stepper | None:
    """Returns what takes the steps of a prepared optimizer, or None for any other."""
    return vars(optimizer).get("_stepper")
