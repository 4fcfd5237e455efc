"""Tells each loader of the optimizer steps that follow its batches.

The tables here only find the loaders to ask. Each loader decides for itself whether a step concerns it.
"""

import functools
import threading
import weakref
from collections.abc import Collection
from typing import Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwright.engines.base import Engine
from shardwright.step.iterations import Step, describe_step, timestamp
from shardwright.step.optimizer import stepper_of
from shardwright.step.rebind import engines_of


class StepListener(Protocol):
    """A loader's `EpochTracker`."""

    def awaits_step(self, since: int) -> bool: ...

    def step_on_open(self, step: Step, since: int) -> int: ...

    def step_on_closed(self, step: Step, since: int, newest_open: int) -> None: ...


_listeners: "weakref.WeakSet[StepListener]" = weakref.WeakSet()
_lock = threading.RLock()  # a prefetching thread may be the one that adds a listener
# Timestamps, by optimizer. Not with a finalizer, by which a trial would take the optimizer for one with native state.
_last_steps: WeakIdKeyDictionary = WeakIdKeyDictionary()
_awaited_at = 0  # no listener has begun to await a step since then, so a steady step need not ask them


def listen_to_steps(listener: StepListener) -> None:
    with _lock:
        _register_hook()
        _listeners.add(listener)


def await_step() -> None:
    global _awaited_at
    _awaited_at = timestamp()


def models_stepped_by(optimizer: Optimizer) -> Collection[Engine]:
    stepper = stepper_of(optimizer)  # during its step, a prepared optimizer's groups may hold shards
    return list(stepper.window.members) if stepper else engines_of(optimizer)


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    since, _last_steps[optimizer] = _last_steps.get(optimizer, 0), timestamp()
    if _awaited_at > since and (models := models_stepped_by(optimizer)):
        _tell_listeners(describe_step(models, since), since)


def _tell_listeners(step: Step, since: int) -> None:
    with _lock:
        listeners = list(_listeners)
    awaiting = [listener for listener in listeners if listener.awaits_step(since)]
    newest_open = max((listener.step_on_open(step, since) for listener in listeners), default=0)
    for listener in awaiting:
        listener.step_on_closed(step, since, newest_open)
