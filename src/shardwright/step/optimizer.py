"""The prepared optimizer: the user's own object, whose class gains a step that means the same on every engine."""

import functools
from collections.abc import Callable
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.step import optim_shards
from shardwright.step.stepper import Stepper

_LAYOUT = "shardwright_layout"


class PreparedOptimizer:
    _unprepared: Any
    _stepper: Stepper

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        vars(self)["_opt_called"] = True
        return self._stepper.step(self._stepper.patch or super().step, closure, args, kwargs)  # type: ignore[misc]

    # torch wraps a step that lacks these. Its hooks already wrap the inner step, and so run on real steps alone.
    step.hooked = step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._stepper.zero_grad(set_to_none):
            inner = super().zero_grad  # type: ignore[misc]
            inner() if set_to_none else inner(set_to_none=False)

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


@functools.cache
def prepared_class(mixin: type, kind: type) -> type:
    names = {"_unprepared": kind, "__module__": kind.__module__, "__doc__": kind.__doc__}
    make: Any = type(kind)
    # An object's class can be changed only to one whose first base has its layout.
    return make(kind.__name__, (make(kind.__name__, (kind,), dict(names)), mixin, kind), names)


def stepper_of(optimizer: Any) -> Stepper | None:
    return vars(optimizer).get("_stepper")
