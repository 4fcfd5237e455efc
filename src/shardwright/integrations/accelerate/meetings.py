"""The places at which all ranks finish a `save_state` that the main rank has called alone, under ZeRO 1 or 2.

The others hold shards of the optimizer's state, and must hear of the save before their next step changes those. That
takes one barrier on the host before each real step. Only a script with save hooks pays for it: accelerate itself needs
every rank here, and it is scripts with hooks, such as diffusers', that leave the call to one.
"""

import atexit
import multiprocessing.util
import os
import secrets
import sys
import weakref
from typing import Any

from shardwright._compat.accelerate_checkpoints import Registry, registry_of
from shardwright.checkpoint import apart
from shardwright.checkpoint.background import exit_with
from shardwright.distributed.control import ControlChannel, digest
from shardwright.distributed.progress import Wait
from shardwright.errors import ShardwrightError
from shardwright.step.optimizer import stepper_of
from shardwright.step.rebind import engines_of


def shards_optimizer_state(registry: Registry) -> bool:
    engines = (engine for wrapper in registry.optimizers for engine in engines_of(wrapper.optimizer))
    return any(engine.capabilities.shards_optimizer for engine in engines)


class Meetings:
    """One accelerator's deferred saves, which only the main rank knows of."""

    def __init__(self, accelerator: Any, control: ControlChannel) -> None:
        self.accelerator, self.control = weakref.ref(accelerator), control
        self.before_each_step: bool | None = None  # agreed at the first step
        self.deferred: list[apart.Snapshot] = []
        self.kept: Any = None  # the accelerator, while a save may need its optimizers after the script has let go of it
        self.pid = os.getpid()
        self.job = control.store.compare_set("job name", "", secrets.token_hex(8)) if control.size > 1 else b""

    def stamp(self) -> str:
        """Returns a name for this job's present step, which is the same on all ranks."""
        steppers = (stepper_of(wrapper.optimizer) for wrapper in registry_of(self.accelerator()).optimizers)
        return f"{digest((self.job, [stepper.window.steps for stepper in steppers if stepper])):016x}"

    def defer(self, snapshot: apart.Snapshot) -> None:
        self.deferred.append(snapshot)

    def before_step(self) -> None:
        if self.before_each_step is None:
            self._agree()
        elif self.before_each_step:
            self.meet("optimizer.step()")

    def _agree(self) -> None:
        registry = registry_of(self.accelerator())
        engines = [engine for wrapper in registry.optimizers for engine in engines_of(wrapper.optimizer)]
        self.before_each_step = False
        if self.control.size == 1 or any(engine.capabilities.shards_params for engine in engines):
            return
        if shards_optimizer_state(registry):  # a script may register its hooks on the main rank only
            self.before_each_step = bool(self.control.barrier("optimizer.step()", len(registry.save_hooks))[1])
        if self.before_each_step:
            self.kept = self.accelerator()
            atexit.register(self._meet_at_exit)
            if multiprocessing.parent_process():  # such a child may skip `atexit`
                multiprocessing.util.Finalize(self, self._meet_at_exit, exitpriority=1)

    def meet(self, place: str, hint: str = "", wait: Wait = "timeout") -> None:
        """Does a barrier, and then finishes the deferred saves."""
        _, count = self.control.barrier(place, len(self.deferred), hint=hint, wait=wait)
        for _ in range(count):
            optimizers = [wrapper.optimizer for wrapper in registry_of(self.accelerator()).optimizers]
            apart.finish_deferred(self.deferred.pop(0) if self.deferred else None, optimizers, place)

    def end(self, place: str) -> None:
        """Finishes the deferred saves for the last time, before the optimizers go."""
        have_met, self.before_each_step = self.before_each_step, None
        atexit.unregister(self._meet_at_exit)
        if have_met:
            self.meet(place, wait="patient")
        self.kept = None

    def _meet_at_exit(self) -> None:
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if os.getpid() != self.pid or isinstance(error, Exception | KeyboardInterrupt):
            return
        try:
            self.end("the end of the script")
        except ShardwrightError as failure:
            exit_with(failure)
