"""An optimizer's accumulation window: when its step is real, and what its gradients are divided by.

A *micro-step* is one call of `opt.step()`. All but a window's last are *deferred*, and the last is *real*.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import cast

import torch
import torch.distributed as dist

from shardwright.distributed.mesh import Mesh
from shardwright.engines.base import Engine, ParamInfo
from shardwright.errors import ShardwrightError
from shardwright.log import warn
from shardwright.options import Options
from shardwright.step import backward, norms
from shardwright.step.backward import BackwardPass
from shardwright.step.edits import EditDetector
from shardwright.step.epoch_end import EpochEnd
from shardwright.step.gradients import state_of
from shardwright.step.scaler import Scaler
from shardwright.step.usage import Usage

_DISCARDS = 3


class Window:
    """Counts one optimizer's micro-steps, and makes its gradients those of the whole batch before a real step."""

    def __init__(self, options: Options, mesh: Mesh, loaders: Sequence[object] = ()) -> None:
        self.options, self.mesh, self.size = options, mesh, options.accumulate
        self.scaler = Scaler() if options.precision == "fp16" else None
        self.epoch_end, self.edits = EpochEnd(loaders), EditDetector()
        self.params: list[ParamInfo] = []
        self.members: dict[Engine, Usage] = {}
        # Under `Accelerator`, which decides when a step is due and has divided the loss itself.
        self.is_due: Callable[[], bool] | None = None

        self.calls = 0  # of `step()`
        self.steps = 0  # those that changed the weights
        self.stepped = False  # the last call did
        self.waiting = False  # the last call was deferred, or skipped for an overflow
        self.grad_norm: torch.Tensor | None = None  # the last that was measured, before clipping
        self.passes = 0  # the models' backward passes up to the last real step
        self.latest: BackwardPass | None = None  # the last pass that `backward_ended` has counted
        self.discards = 0  # windows with deferred steps that were discarded since the last real step
        self.idle = False  # the script seems to have put this optimizer aside
        self.reset()

    def reset(self) -> None:
        self.micro_step = 0  # deferred steps so far
        self.unstepped: BackwardPass | None = None  # a pass that has come since the last call of `step()`
        self.loss_kinds: set[str] = set()  # of backward pass: "plain", "scaled" or "weighted"
        self.loss_weight: float | torch.Tensor = 0.0  # this rank's sum
        self.total_weight: float | None = None  # all ranks', once it has been exchanged
        self.loss_scale = 1.0
        self.overflow: torch.Tensor | None = None  # inf if this rank saw a gradient that was not finite, or else 0
        self.unscaled = False  # and looked at for an overflow, with no backward pass since
        self.clipped = False
        self.edits.forget()

    def hold(self, infos: list[ParamInfo], listen: bool = True) -> None:
        """Takes on the optimizer's weights. Without `listen`, backward passes go on as if it did not exist."""
        self.params = infos
        by_engine: dict[Engine, list[ParamInfo]] = {}
        for info in infos:
            by_engine.setdefault(info.engine, []).append(info)
        for engine in by_engine:
            if self.size > 1 or self.scaler:
                state_of(engine).watch()
        self.members = {engine: Usage(engine, members) for engine, members in by_engine.items()}
        self.epoch_end.models = self.members.keys()
        if listen:
            self.share_scaler()
            for other in self.overlapping():
                other.idle = other.idle or (other.calls > 0 and not self.calls)
            self.wake()

    def share_scaler(self) -> None:
        """A model's later optimizers go on with the scale that its first has found."""
        if self.scaler and not self.calls:
            others = (other for engine in self.members for other in state_of(engine).all_windows)
            self.scaler = next((other.scaler for other in others if other.scaler), self.scaler)

    def overlapping(self) -> list["Window"]:
        """The windows of other optimizers that hold some of the same weights."""
        found = []
        for engine, usage in self.members.items():
            for other in cast(list[Window], state_of(engine).all_windows):
                if other is not self and engine in other.members and usage.indexes & other.members[engine].indexes:
                    found.append(other)
        return found

    def is_superseded(self) -> bool:
        """Whether another optimizer has taken over. This window then has no say until its next `step()`."""
        return self.idle and any(not other.idle for other in self.overlapping())

    def forget_if_superseded(self) -> None:
        if self.is_superseded():
            self.reset()

    def wake(self) -> None:
        self.idle = False
        for engine in self.members:
            state_of(engine).add_window(self)

    def params_of(self, engine: Engine) -> list[ParamInfo]:
        return self.members[engine].params if engine in self.members else []

    @property
    def will_step(self) -> bool:
        """Whether the next call of `step()` is real."""
        if self.is_due:
            return self.is_due()
        return self.micro_step + 1 >= self.size or self.epoch_end.is_here()

    # What the models report

    def forward_began(self, inputs: object) -> None:
        if self.size > 1:
            self.epoch_end.note_inputs(inputs)

    def backward_began(self, began: BackwardPass) -> None:
        self.notice_idling()
        if self.size > 1 and not self.idle:
            self.edits.check(self.params)

    def notice_idling(self) -> None:
        """Marks the window idle if only another optimizer has stepped on a pass that reached both."""
        if self.unstepped is not None and self.unstepped.stepped:
            self.idle = True

    def backward_ended(self, finished: BackwardPass) -> None:
        """Counts a finished pass, and averages the gradients at once if a real step is due."""
        if finished is self.latest:  # it reached several of the optimizer's models
            return
        self.latest, scaling = finished, finished.scaling
        states = [(state, usage) for engine, usage in self.members.items() if (state := state_of(engine)).running]
        loss_weight = scaling.loss_weight if scaling else None
        if any(len(state.windows) == 1 or not state.arrived.isdisjoint(usage.indexes) for state, usage in states):
            self.unstepped = finished
            self.loss_kinds.add("plain" if scaling is None else "scaled" if loss_weight is None else "weighted")
            if loss_weight is not None:
                self.loss_weight = self.loss_weight + loss_weight
        if loss_weight is not None:
            self.total_weight = None
        self.loss_scale, self.unscaled = scaling.scale if scaling else 1.0, False
        if self.is_superseded():
            return
        if not self.will_step:
            if self.size > 1 and not self.idle:
                self.edits.remember(self.params, by_value=self.calls < self.size)
        elif all(state.sync for state, _ in states):
            # Already now, so that the script's own clipping and logging see the gradients that the step will use.
            self.average(loss_weight is not None)

    def reducing_early(self) -> AbstractContextManager[None]:
        return self.edits.excusing(self.params)

    def backward_failed(self, failed: BackwardPass) -> None:
        self.unstepped = failed
        self.edits.forget()

    # What the optimizer asks

    def allows_zero_grad(self) -> bool:
        """Whether `zero_grad` clears the gradients now. If it does, the window starts afresh."""
        if self.micro_step and self.unstepped is None:
            return False  # it stands first or last in the loop
        if self.micro_step and self.unstepped is not None and self.unstepped.stepped:
            raise ShardwrightError(
                "zero_grad() was called inside an accumulation window, to drop gradients from another optimizer's "
                "backward pass. They cannot be told from the window's own any more.",
                "Freeze these weights with requires_grad_(False) during the forward and backward of that pass.",
            )
        if self.micro_step:
            self.discards += 1
            if self.discards == _DISCARDS:
                warn(
                    f"zero_grad() after a backward pass has discarded {_DISCARDS} accumulation windows in a row, with "
                    "no real step. For gradients that are not meant for the step, such as an input's, use "
                    "torch.autograd.grad() in place of backward() and zero_grad()."
                )
        if self.loss_kinds or self.micro_step or self.unstepped:
            self.reset()
        return True

    def cleared(self, set_to_none: bool) -> None:
        for engine, usage in self.members.items():
            if (state := state_of(engine)).nodes:
                state.cleared(usage.indexes, set_to_none)

    def average(self, weighted: bool = False) -> None:
        """Unscales the gradients, and divides them by the window's length or weight."""
        divisor = 1.0 if self.is_due else self.micro_step + 1.0
        if weighted or "weighted" in self.loss_kinds:
            if self.total_weight is None:
                total = torch.tensor(float(self.loss_weight), dtype=torch.float64, device="cpu")
                if self.mesh.job.size > 1:
                    dist.all_reduce(total, group=self.mesh.control.group)
                self.total_weight = float(total)
            divisor = self.total_weight / self.mesh.job.size or 1.0  # a rank's mean, which is also a batch group's
        for engine, usage in self.members.items():
            state = state_of(engine)
            state.rescale(usage.params, 1 / divisor)
            if divisor != 1:  # they count in the model's norm too
                state.rescale(state.without_window(), 1 / divisor)
        if self.scaler and not self.unscaled:  # before the script can clamp an inf away
            found = norms.overflow(self.params, self.mesh.device)
            self.overflow = found if self.overflow is None else self.overflow + found
        self.unscaled = True

    def finish_gradients(self) -> None:
        """Makes the gradients those of the step: reduced, unscaled and averaged. It may be called again."""
        backward.recover()
        if self.scaler and "plain" in self.loss_kinds:
            raise ShardwrightError(
                "precision='fp16' needs a scaled loss, but loss.backward() was called directly.",
                "Call sw.backward(loss) instead, with no GradScaler.",
            )
        if "weighted" in self.loss_kinds and len(self.loss_kinds) > 1:
            raise ShardwrightError(
                "some of this step's backward passes had a weight and some had none.",
                "Pass weight= to every sw.backward() of the step, or to none.",
            )
        for engine, usage in self.members.items():
            state_of(engine).finish(usage.params)
        if self.loss_kinds or self.micro_step:
            self.average()

    @property
    def is_gathering(self) -> bool:
        """Whether it has gradients that a step of its optimizer is coming for."""
        return not self.idle and (self.micro_step > 0 or self.unstepped is not None)

    def clipped_at(self, norm: torch.Tensor) -> None:
        self.grad_norm, self.clipped = norm, True

    @torch.no_grad()
    def ready_for_step(self) -> bool:
        """Finishes and clips the gradients. False if they overflowed, on any rank."""
        backward.recover()
        if self.size > 1:
            self.edits.check(self.params)
        self.require_backward_on_all_ranks_or_none()
        self.finish_gradients()
        for usage in self.members.values():
            usage.drop_unused()
        limit = self.options.max_grad_norm
        if limit is None and not self.scaler:
            return True
        norm = norms.global_norm(self.params, self.mesh.device, overflow=self.overflow)
        if not self.clipped:
            self.grad_norm = norm
        if self.scaler:
            overflowed = not bool(norm.isfinite())
            self.scaler.update(self.loss_scale, overflowed)
            if overflowed:
                return False
        if limit is not None:
            norms.clip(self.params, norm, limit)
        return True

    def count_passes(self) -> int:
        return sum(state_of(engine).passes for engine in self.members)

    def require_backward_on_all_ranks_or_none(self) -> None:
        if self.mesh.job.size > 1 and self.count_passes() == self.passes:
            self.mesh.control.barrier(
                "an optimizer.step() that no backward pass came before",
                hint=f"On rank {self.mesh.job.rank} no gradient reached the model, as with a constant loss. "
                "Compute the loss from the model on every rank; sw.backward(loss, weight=0) makes a batch count for "
                "nothing.",
            )

    # Each call of `step()` ends in one of these

    def defer(self) -> None:
        self.count_call(stepped=False, short=False)
        if not self.is_due:
            self.micro_step += 1

    def close(self, stepped: bool, short: bool = False) -> None:
        """Ends the window after a real step, or one skipped for an overflow. It is `short` if its epoch ended it."""
        self.count_call(stepped, short)
        self.passes, self.discards = self.count_passes(), 0
        for engine, usage in self.members.items():
            state_of(engine).stepped(usage.indexes)
        self.reset()

    def close_unwatched(self) -> None:
        """`close`, for a window of one micro-batch that no backward pass has reported to."""
        self.calls += 1
        self.steps += 1
        self.stepped, self.waiting = True, False

    def count_call(self, stepped: bool, short: bool) -> None:
        if self.size > 1 or self.scaler:
            self.epoch_end.note_step(ends_short_window=short)
        if self.unstepped is not None:
            self.unstepped.stepped, self.unstepped = True, None
        self.calls += 1
        self.steps += stepped
        self.stepped, self.waiting = stepped, not stepped

    def resume(self, steps: int) -> None:
        """Goes on from a checkpoint, without what the window had gathered."""
        self.steps, self.stepped, self.waiting = steps, False, False
        self.reset()


def windows_of(engine: Engine) -> list[Window]:
    """Returns the windows of the optimizers that are in use on the engine's parameters."""
    return cast(list[Window], state_of(engine).windows)
