"""One call of a prepared optimizer's `step`, which means the same on every engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright._compat.autograd import in_backward
from shardwright._compat.optimizers import (
    STEP_WAS_CALLED,
    is_scheduler_wrapper,
    is_stepped_by_scaler,
    take_over_unscaling,
)
from shardwright.distributed.progress import STEP, tracker
from shardwright.distributed.same_batch import is_due
from shardwright.distributed.same_loss import DifferentLosses
from shardwright.engines.base import Engine, ParamInfo, param_info_of
from shardwright.engines.boundary import same_loss_of
from shardwright.errors import ShardwrightError
from shardwright.log import warn
from shardwright.planning.known_optimizers import known_as
from shardwright.step import audit, backward, optim_shards, replicas
from shardwright.step.closures import Closure
from shardwright.step.optimizer_methods import MethodCall
from shardwright.step.owners import Owners
from shardwright.step.retrial import Retrial
from shardwright.step.window import Window

_EAGER_MOVES = 3
stepping: list[Optimizer] = []  # the prepared optimizers whose own `step` is running


class _Overflow(Exception):
    """Leaves the optimizer's own `step`, from inside its closure."""


class Stepper:
    """Takes one optimizer's steps: defers them, or finishes the gradients and runs its own `step` on its shards."""

    def __init__(self, optimizer: Optimizer, window: Window, bind: Callable[[Optimizer], None]) -> None:
        self.optimizer, self.window, self.bind = optimizer, window, bind
        self.outside: list[Engine] = []  # for the tensors that belong to no model
        self.owners = Owners(optimizer)
        self.copies: optim_shards.Copies = {}
        self.knows_parameters = known_as(optimizer) != "elementwise"
        self.retrial: Retrial | None = None
        self.exposed = False  # the optimizer holds the tensors that it steps
        self.call: MethodCall | None = None  # of another method of the optimizer, which is running
        self.tried_methods: set[str] = set()
        self.rates: list[float] = []  # at the last call, of the groups that a scheduler knows
        self.eager_moves = 0  # deferred steps in a row after which they changed
        patch = vars(optimizer).pop("step", None)  # a scheduler's would go round our step; anyone else's is kept
        self.patch = None if is_scheduler_wrapper(patch) else patch
        if window.size > 1:  # a GradScaler then shows itself to `step`, instead of unscaling a partial sum
            take_over_unscaling(optimizer)

    def params(self) -> list[torch.Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def refresh(self, replaced: Mapping[ParamInfo, torch.Tensor]) -> None:
        """Reads the optimizer's groups, in which `bind` has put prepared tensors in place of the `replaced` ones."""
        window, params = self.window, self.params()
        infos = [info for param in params if (info := param_info_of(param))]
        self.owners.refresh(replaced)
        self.ids = list(map(id, params))
        self.swaps = optim_shards.needs_swap([info for info in infos if info not in self.owners.slots])
        optim_shards.copy_tags(infos)
        window.hold(infos)
        alone = all(engine.capabilities.one_process for engine in window.members)
        self.plain = alone and window.options.max_grad_norm is None and not window.scaler
        audit.enrol(self.optimizer, window)
        self.conform()
        sharding = [engine.capabilities for engine in window.members if engine.capabilities.shards_optimizer]
        if sharding and known_as(self.optimizer) == "unknown":
            on_flat_shards = any(each.optim_sharding.cuts_tensors and not each.uses_dtensors for each in sharding)
            self.retrial = Retrial(self.optimizer, self.owners, on_flat_shards)

    def conform(self, has_plain_shards: bool = False) -> None:
        """Leaves this rank its part of the optimizer's state, in the form that the step needs."""
        self.owners.gather_state(has_plain_shards)
        with self.owners.placed():
            optim_shards.conform(self.optimizer)
        self.present_state(to_script=not self.exposed)

    def present_state(self, to_script: bool) -> None:
        if self.swaps or self.owners:  # its state is made of plain tensors
            return
        for engine in self.window.members:
            engine.present_state(vars(self.optimizer).get("state", {}), to_script)

    def step(self, inner: Callable[..., Any], closure: Callable[[], Any] | None, args: Any, kwargs: Any) -> Any:
        """Runs one call of `step()`. `inner` is the optimizer's own step."""
        if self.call:
            with self.call.paused():
                return self.step(inner, closure, args, kwargs)
        window = self.window
        count = 0
        for group in self.optimizer.param_groups:
            count += len(group["params"])
        unwatched = self.plain and window.size == 1 and not (window.loss_kinds or window.is_due)
        if count != len(self.ids) or not (unwatched or list(map(id, self.params())) == self.ids):
            self.bind(self.optimizer)
        if window.idle:
            window.wake()
        if unwatched and closure is None:
            window.close_unwatched()
            stepping.append(self.optimizer)
            try:
                return inner(*args, **kwargs) if args or kwargs else inner()  # Python inlines only the plain call
            finally:
                stepping.pop()

        self.refuse_misuse()
        backward.recover()
        if window.size > 1:
            self.notice_eager_scheduler()
        sends = any(engine.capabilities.shards_optimizer or engine.buffers.changing for engine in window.members)
        tracker.enter(STEP, sends and window.will_step)
        try:
            result = self.micro_step(inner, closure, args, kwargs)
        except BaseException as error:
            tracker.fail(STEP, error)
            raise
        tracker.leave(STEP)
        return result

    def micro_step(self, inner: Callable[..., Any], closure: Callable[[], Any] | None, args: Any, kwargs: Any) -> Any:
        """Defers the step, or takes it and closes the window."""
        window = self.window
        for engine in window.members:
            engine.changes.follow()
        if not window.will_step:
            deferred = None if closure is None else Closure(closure, window, lambda: None)
            if deferred:
                deferred.evaluate()
            window.defer()
            return deferred.own_loss if deferred else None
        short = window.micro_step + 1 < window.size
        if self.retrial:
            self.retrial.before_step(window.steps)
        if self.owners:
            self.owners.steps = window.steps
            self.owners.is_audited = is_due(window.steps + 1) and bool(self.retrial or self.patch)
            inner = self.owners.around(inner, is_patched=self.patch is not None, has_closure=closure is not None)
        stepped, result = self.real_step(inner, closure, args, kwargs)
        if self.retrial:
            self.retrial.note_step()
        window.close(stepped, short)
        after_step(window)
        return result

    def notice_eager_scheduler(self) -> None:
        """A scheduler that was not prepared moves after deferred steps too, and so runs too fast."""
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups if "initial_lr" in group and isinstance(group["lr"], float)]
        if self.window.micro_step and self.eager_moves < _EAGER_MOVES:
            self.eager_moves = self.eager_moves + 1 if rates != self.rates else 0
            if self.eager_moves == _EAGER_MOVES:
                warn(
                    "the learning rate changes after steps that accumulate= has deferred, so a scheduler that counts "
                    "real steps runs too fast. Pass it to prepare(), or step it under `if opt.stepped:`."
                )
        self.rates = rates

    def refuse_misuse(self) -> None:
        window = self.window
        if not self.plain or window.size > 1 or "weighted" in window.loss_kinds or backward.is_scaled():
            refuse_step_inside_backward()
        if is_stepped_by_scaler(self.optimizer) and (window.size > 1 or window.options.max_grad_norm is not None):
            option = "accumulate=" if window.size > 1 else "max_grad_norm= and a fused optimizer"
            raise ShardwrightError(
                f"the script's own GradScaler cannot be used with {option}: it would unscale at the wrong time.",
                "Remove the scaler, pass precision='fp16' to prepare(), and call sw.backward(loss).",
            )

    def real_step(
        self, inner: Callable[..., Any], closure: Callable[[], Any] | None, args: Any, kwargs: Any
    ) -> tuple[bool, Any]:
        """Returns whether the parameters were updated, and what `step` returns."""
        window = self.window
        if (closure is None or window.unstepped is not None) and not ready_for_step(window):
            return False, None
        with ExitStack() as stack:
            if closure is None:
                self.expose_optim_shards(stack)
                return True, inner(*args, **kwargs)

            def in_the_models_view() -> Any:
                stack.close()
                loss = wrapped()
                self.expose_optim_shards(stack)
                return loss

            def finish_gradients() -> None:
                if not ready_for_step(window):
                    raise _Overflow

            wrapped = Closure(closure, window, finish_gradients)
            self.expose_optim_shards(stack)
            try:
                return True, wrapped.result_for_script(inner(in_the_models_view, *args, **kwargs))
            except _Overflow:
                return False, wrapped.own_loss

    def expose_optim_shards(self, stack: ExitStack) -> None:
        """Has the optimizer hold its shards until the stack closes. Then the model gets the new values."""
        self._expose(stack, in_step=True)

    def expose_for_method(self, stack: ExitStack, name: str) -> None:
        """The same for another method, which also needs the tensors that have no gradient."""
        self.window.mesh.control.barrier(
            f"{type(self.optimizer).__name__}.{name}()",
            hint="It uses weights or optimizer state that are split among the ranks, so every rank must call it.",
        )
        self._expose(stack, in_step=False)
        if self.owners:
            stack.enter_context(self.owners.whole(self.owners.buckets, in_step=False))

    def _expose(self, stack: ExitStack, in_step: bool) -> None:
        self.present_state(to_script=False)
        stack.callback(self.present_state, to_script=True)
        for engine in self.window.members:
            engine.restore_views()
            stack.enter_context(engine.stepping())
        if self.swaps:
            optimizer, owned = self.optimizer, self.owners.slots
            stack.enter_context(optim_shards.swapped(optimizer, owned, self.copies, in_step, self.knows_parameters))
        stepping.append(self.optimizer)
        stack.callback(stepping.pop)
        self.exposed = True
        stack.callback(setattr, self, "exposed", False)

    def outside_methods(self) -> AbstractContextManager[None]:
        """Surrounds our own use of the groups and the state, which another method of the optimizer may have caused."""
        return self.call.paused() if self.call else nullcontext()

    def zero_grad(self, set_to_none: bool) -> bool:
        """Whether the optimizer's own `zero_grad` must run too."""
        window = self.window
        if backward.running is not None:
            backward.recover()
        elif self.plain and window.latest is None and not (window.micro_step or window.unstepped or self.swaps):
            return True  # no backward pass has ever reported to the window
        if not window.allows_zero_grad():
            return False
        if self.swaps or (self.exposed and self.owners):
            for engine, usage in window.members.items():
                engine.clear_gradients(usage.params, set_to_none)
        window.cleared(set_to_none)
        return not self.swaps or self.exposed

    def resume(self, steps: int, loss_scale: dict[str, Any] | None) -> None:
        window = self.window
        window.resume(steps)
        self.present_state(to_script=True)
        self.optimizer.zero_grad()
        vars(self.optimizer)[STEP_WAS_CALLED] = steps > 0
        if window.scaler and loss_scale:
            window.scaler.scale, window.scaler.good_steps = loss_scale["scale"], loss_scale["good_steps"]

    @property
    def layout(self) -> str | None:
        """Says whose part the optimizer's `state_dict()` holds; None if it holds everything."""
        return f"{self.shard_layout}, with owners {self.owners.layout}" if self.owners else self.shard_layout

    @property
    def shard_layout(self) -> str | None:
        """The layout of an optimizer that steps the engines' own shards."""
        labels = {_label(engine) for engine in self.window.members if engine.capabilities.shards_optimizer}
        mesh = self.window.mesh
        return f"rank {mesh.job.rank} of {mesh.job.size} under {' and '.join(sorted(labels))}" if labels else None


def _label(engine: Engine) -> str:
    parts = engine.mesh.tensor.size
    return engine.capabilities.label + (f" with tensor_parallel={parts}" if parts > 1 else "")


def refuse_step_inside_backward() -> None:
    if in_backward():
        raise ShardwrightError(
            "optimizer.step() was called inside the backward pass, before the gradients are reduced and averaged.",
            "Remove the hook, and call step() after backward(). To save memory, use engine='fsdp' or offload=.",
        )


def ready_for_step(window: Window) -> bool:
    """Finishes the gradients, alike on the ranks that hold the same weights. False if they overflowed."""
    for engine in window.members:
        if same_loss := same_loss_of(engine):
            try:
                same_loss.compare()
            except DifferentLosses:
                # Weights that differ give different losses too, and the audit can name them.
                audit.audit([engine], f"of step {window.steps + 1}")
                raise
    if not window.ready_for_step():
        return False
    replicas.agree_on_gradients(window)
    return True


def after_step(window: Window, outside: Sequence[torch.Tensor] = ()) -> None:
    """Keeps the ranks alike after a real step. `outside` are stepped tensors that nothing of ours synchronizes."""
    if window.mesh.job.size == 1:
        return
    due = window.stepped and is_due(window.steps)
    if due:
        audit.audit(list(window.members), f"of step {window.steps}", outside)
        replicas.agree_on_weights(window)
    for engine in window.members:
        engine.buffers.follow_main(due and engine.options.audit)
