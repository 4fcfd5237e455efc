"""The prepared optimizer: the user's own object, whose class gains a step that means the same on every engine."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright.engines.weights import weight_of
from shardwright.errors import ShardwrightError
from shardwright.runtime.collect import mean
from shardwright.training import cursors, norms, operands
from shardwright.training.window import Window

_LAYOUT = "shardwright_layout"


class Stepper:
    def __init__(self, optimizer: Optimizer, window: Window, bind: Callable[[Optimizer], None]) -> None:
        self.optimizer, self.window, self.bind = optimizer, window, bind
        self.steps, self.stepped = 0, False
        self.outside: list[Any] = []  # engines for the tensors that belong to no model
        patch = vars(optimizer).pop("step", None)  # a scheduler's would go round our step; anyone else's is kept
        self.patch = None if hasattr(patch, "_wrapped_by_lr_sched") else patch

    @property
    def will_step(self) -> bool:
        return self.window.will_step

    @property
    def grad_norm(self) -> torch.Tensor | None:
        return self.window.norm

    def refresh(self) -> None:
        """Reads the optimizer's groups, whose tensors `bind` has made prepared ones."""
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        weights = [weight for param in params if (weight := weight_of(param))]
        self.count, self.swaps = len(params), operands.needs_swap(weights)
        self.window.hold(weights)
        engines = self.window.members
        self.plain = all(engine.traits.one_process for engine in engines) and self.window.options.max_grad_norm is None
        operands.conform(self.optimizer)

    def step(self, inner: Callable[..., Any], closure: Callable[[], Any] | None, args: Any, kwargs: Any) -> Any:
        window, loss = self.window, None
        cursors.steps += 1
        count = 0
        for group in self.optimizer.param_groups:
            count += len(group["params"])
        if count != self.count:
            self.bind(self.optimizer)
        if self.plain and closure is None and window.size == 1 and not (window.kinds or window.scaler or window.told):
            self.steps, self.stepped, window.waiting = self.steps + 1, True, False
            return inner(*args, **kwargs)
        repeats = closure is not None and _repeats_closure(self.optimizer)
        if repeats and (window.size > 1 or window.scaler):
            raise ShardwrightError(
                f"{type(self.optimizer).__name__} calls its closure several times a step.",
                "It cannot be used with accumulate= or precision='fp16'.",
            )
        if closure is not None and not repeats:
            with torch.enable_grad():
                loss = closure()
        self.stepped = real = window.will_step
        if real and closure is not None and repeats:
            loss = inner(functools.partial(self.evaluate, closure), *args, **kwargs)
        elif real:
            self.stepped = self.finish_gradients()
            if self.stepped:
                result = self.update(inner, args, kwargs)
                loss = result if closure is None else loss
        if real:
            for engine in window.members:
                engine.buffers.follow_main()
        self.steps, window.waiting = self.steps + self.stepped, not self.stepped
        window.advance(real)
        return loss

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        """Every rank must see the same loss, or their line searches part ways."""
        loss = closure()
        self.finish_gradients()
        return mean(loss) if self.window.here.size > 1 else loss

    @torch.no_grad()
    def finish_gradients(self) -> bool:
        """False if they overflowed, on any rank."""
        window = self.window
        scale, limit = window.scale, window.options.max_grad_norm
        window.settle()
        for usage in window.members.values():
            usage.settle()
        if limit is not None or window.scaler:
            norm = norms.global_norm(window.weights, window.here.device)
            window.norm = window.norm if window.clipped else norm
            if window.scaler:
                overflowed = not bool(norm.isfinite())
                window.scaler.update(scale, overflowed)
                if overflowed:
                    return False
            if limit is not None:
                norms.clip(window.weights, norm, limit)
        return True

    def update(self, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with ExitStack() as stack:
            for engine in self.window.members:
                stack.enter_context(engine.stepping())
            if self.swaps:
                stack.enter_context(operands.swapped(self.optimizer))
            return inner(*args, **kwargs)

    def zero_grad(self, set_to_none: bool) -> bool:
        """Whether the optimizer's own `zero_grad` must run too."""
        window = self.window
        if window.taken:
            return False
        for engine, usage in window.members.items():
            if self.swaps:
                engine.clear_gradients(usage.weights, set_to_none)
            if engine.watch.nodes:
                engine.watch.forget(usage.weights, set_to_none)
        if window.kinds:
            window.cleared()
        return not self.swaps

    def resume(self, steps: int, loss_scale: dict[str, Any] | None) -> None:
        """Goes on from a checkpoint, without what the window had gathered."""
        window = self.window
        self.steps, self.stepped, window.taken, window.waiting = steps, False, 0, False
        self.optimizer.zero_grad()
        vars(self.optimizer)["_opt_called"] = steps > 0
        if window.scaler and loss_scale:
            window.scaler.scale, window.scaler.good_steps = loss_scale["scale"], loss_scale["good_steps"]

    @property
    def layout(self) -> str | None:
        """Whose part `state_dict()` holds, if it is not the whole."""
        labels = {engine.traits.label for engine in self.window.members if engine.traits.operands != "all"}
        here = self.window.here
        return f"rank {here.rank} of {here.size} under {' and '.join(sorted(labels))}" if labels else None


def _repeats_closure(optimizer: Any) -> bool:
    closure = inspect.signature(optimizer._unprepared.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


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
        operands.conform(self._stepper.optimizer)

    def __getattr__(self, name: str) -> Any:
        """Here and not in properties, so that an optimizer's own attribute of the same name is left alone."""
        if name in ("will_step", "stepped", "steps", "grad_norm"):
            return getattr(self._stepper, name)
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
