"""Decides which of a loader's iterations are its epochs, and so where a checkpoint resumes.

The *leader* is the iteration whose position is the loader's. An iteration leads once an optimizer steps on its batches.
Until a loader has been trained on, any iteration that is more than a peek leads, so that inference counts epochs and
resumes too. Every other one is an *evaluation*, which leaves the position and the order of later epochs as they were,
or a *peek* at one batch, which uses up a shuffle and nothing else.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from shardwright._compat.dataloader import draw_base_seed
from shardwright.data.iteration import Iteration, ResumePoint
from shardwright.data.randomness import capture_samplers, reseed_samplers, restore_samplers, shufflers_of
from shardwright.data.sharder import LocalBatch
from shardwright.data.steps import await_step, listen_to_steps
from shardwright.distributed.control import digest
from shardwright.distributed.rng import Streams
from shardwright.step.iterations import IterationRecord, Step, TiedModels, resumed_records, timestamp


class EpochTracker:
    """Begins and closes one loader's iterations, and keeps its epoch, its position and its random streams."""

    def __init__(self, loader: DataLoader[Any], streams: Streams, trains: bool) -> None:
        self.loader, self.streams, self.trains = loader, streams, trains
        self.tied = TiedModels()
        self.idle_point = ResumePoint()  # where the loader is while no iteration leads
        self.leader: Iteration | None = None
        self.latest: Iteration | None = None  # the last to begin
        self.open: list[Iteration] = []
        self.undecided_at = 0  # the timestamp of the newest batch that a step may show to be for training
        self.decided_at = 0  # and of the first tied step after such a batch
        self.trained = False
        self.trained_with_grad = False  # then an iteration under `no_grad` is an evaluation from its start
        self.evaluations = 0  # iterations that began as one; each has an order of its own
        self.uncounted = 0  # iterations that were counted as epochs until training began
        self.peeks_between_epochs = False
        self.spare_peek = False  # the next peek uses up no shuffle
        self.sampler_epochs_set = self.sampler_epochs()  # as we left them; any other value is the script's

    def point(self) -> ResumePoint:
        """Returns where a checkpoint resumes. Inference may be saved on its first batch, while it looks like a peek."""
        latest = self.latest
        if not (latest and latest.yielded and latest.is_peek and self.counts_untrained(latest)):
            return self.confirmed_point()
        left_by_break = latest.in_for_loop and not latest.ended and not self.trains
        return latest.point() if not latest.closed or left_by_break else self.confirmed_point()

    def confirmed_point(self) -> ResumePoint:
        """Returns the point without what may yet turn out to be a peek."""
        return self.leader.point() if self.leader else self.idle_point

    @property
    def epoch(self) -> int:
        latest = self.latest
        if (
            latest
            and not latest.closed
            and not latest.is_evaluation
            and not latest.ended
            and not self.idle_point.in_loop
        ):
            return latest.epoch
        point = self.point()
        return point.epoch - 1 if point.in_loop else point.epoch

    def counts_untrained(self, iteration: Iteration) -> bool:
        """Whether the iteration can be an epoch without a step, as in inference."""
        return not self.trained and not iteration.is_evaluation and (iteration.grad or not self.trains)

    def sampler_epochs(self) -> list[Any]:
        return [
            getattr(shuffler, "epoch", None) for shuffler in shufflers_of(self.loader) if hasattr(shuffler, "set_epoch")
        ]

    def set_sampler_epochs(self, epoch: int) -> None:
        if self.sampler_epochs() == self.sampler_epochs_set:  # or the user has set it
            for shuffler in shufflers_of(self.loader):
                if hasattr(shuffler, "set_epoch"):
                    shuffler.set_epoch(epoch + self.uncounted)
            self.sampler_epochs_set = self.sampler_epochs()

    def is_evaluating(self) -> bool:
        """Whether an iteration that began now would be inside another, or without the gradients that training has."""
        if self.trained_with_grad and not torch.is_grad_enabled():
            return True
        return any(
            other.yielded_at and (other.in_for_loop or (other.trained and not other.ended)) for other in self.open
        )

    def leave_loop(self) -> bool:
        """Ends the `for` loop that a checkpoint was taken in on its last batch. False if there is none."""
        if self.leader or not self.idle_point.in_loop or self.is_evaluating():
            return False
        self.idle_point = replace(self.idle_point, in_loop=False)
        return True

    def skip_rest_of_epoch(self, prepared: object, draw: Callable[[Iteration], None]) -> None:
        """Ends a resumed epoch that will not be read. `draw` moves the random state as reading it would have."""
        if self.leader or self.leave_loop() or self.idle_point.start_state is None or self.is_evaluating():
            return
        iteration = self.begin(prepared, in_for_loop=False)
        draw(iteration)
        iteration.ended = iteration.exhausted = iteration.used_up = True
        self.close(iteration)

    def would_draw_like(self, other: Iteration) -> bool:
        """Whether an epoch that began now would start from the random state that another loader's has started from."""
        resumes = self.leader is None and self.idle_point.start_state is not None
        if resumes or self.is_evaluating() or self.streams.value != other.streams.value:
            return False
        mine, theirs = self.streams.state, other.start_state["random"]
        if mine is None or theirs is None:
            return mine is theirs
        return torch.equal(mine["torch"], theirs["torch"])

    def begin(self, prepared: object, in_for_loop: bool) -> Iteration:
        listen_to_steps(self)
        iteration = self.begin_evaluation(in_for_loop) if self.is_evaluating() else self.begin_epoch(in_for_loop)
        with iteration.drawing():
            iteration.seed = draw_base_seed(self.loader)
        iteration.record = IterationRecord(
            prepared,
            self.tied,
            in_for_loop=in_for_loop,
            may_train=iteration.grad and not iteration.is_evaluation,
            trained_before=self.trained,
        )
        if iteration.resumed:
            resumed_records.append(iteration.record)
        self.open.append(iteration)
        self.latest = iteration
        return iteration

    def begin_epoch(self, in_for_loop: bool) -> Iteration:
        """Begins the resumed epoch or the next one, since the iteration may be training."""
        held = self.latest
        if held and not held.closed and held.is_peek and held.sampler_state is None:
            sampler_state = capture_samplers(self.loader)
            self.undo_draws(held)
            held.sampler_state = sampler_state
        point = self.confirmed_point()
        if point.start_state and self.leader:  # the script left that epoch unfinished
            point = ResumePoint(epoch=point.epoch + 1)
        self.set_sampler_epochs(point.epoch)
        samplers_before = capture_samplers(self.loader)
        start_state = point.start_state or {"random": self.streams.state, "own": samplers_before}
        if point.start_state:
            restore_samplers(self.loader, start_state["own"])
            start_state = {**start_state, "own": capture_samplers(self.loader)}
        streams = Streams(self.streams.value)
        streams.state = start_state["random"]
        return Iteration(
            loader=self.loader,
            streams=streams,
            epoch=point.epoch,
            start_state=start_state,
            grad=torch.is_grad_enabled(),
            in_for_loop=in_for_loop,
            resumed=point.start_state is not None,
            position=point.position,
            snapshot=point.snapshot,
            samplers_before=samplers_before,
        )

    def begin_evaluation(self, in_for_loop: bool) -> Iteration:
        """Begins an evaluation, in an order that costs training no random draw."""
        point = self.confirmed_point()
        if not point.start_state:
            self.set_sampler_epochs(point.epoch)
        self.evaluations += 1
        streams = Streams(digest((self.streams.value, "evaluation", self.evaluations)))
        with streams.drawing():  # gives it a state, which a checkpoint needs if it is trained on after all
            pass
        samplers_before = capture_samplers(self.loader)
        reseed_samplers(self.loader, streams.value)
        sampler_state = capture_samplers(self.loader)
        restore_samplers(self.loader, samplers_before)
        return Iteration(
            loader=self.loader,
            streams=streams,
            epoch=point.epoch,
            start_state={"random": streams.state, "own": sampler_state},
            grad=torch.is_grad_enabled(),
            in_for_loop=in_for_loop,
            is_evaluation=True,
            sampler_state=sampler_state,
        )

    def advance(self, iteration: Iteration, local: LocalBatch) -> None:
        iteration.local, iteration.position, iteration.snapshot = local, local.position, local.snapshot
        iteration.yielded, iteration.yielded_at, iteration.ended = iteration.yielded + 1, timestamp(), local.last
        if iteration is not self.leader or not (iteration.trained and iteration.record.has_tied_step):
            self.undecided_at = iteration.yielded_at
            await_step()
            if self.counts_untrained(iteration) and not iteration.is_peek:
                self.lead(iteration)

    def close(self, iteration: Iteration) -> None:
        iteration.closed = True
        iteration.record.close()
        self.open.remove(iteration)
        if (self.counts_untrained(iteration) and not iteration.is_peek) or (iteration.resumed and iteration.used_up):
            self.lead(iteration)
            if (
                iteration.resumed and iteration.ended
            ):  # an epoch that came from a checkpoint is never taken off the count
                self.idle_point = ResumePoint(epoch=iteration.epoch + 1)
        elif iteration is not self.leader and iteration.sampler_state is None:
            self.undo_draws(iteration)

    def undo_draws(self, iteration: Iteration) -> None:
        """Takes back what an iteration that does not lead has drawn, unless it is a peek: those must differ."""
        if iteration.is_peek and not iteration.resumed and not self.idle_point.in_loop:
            if not self.spare_peek:
                self.streams.state = iteration.streams.state
                self.peeks_between_epochs |= iteration.epoch > 0
                return
            self.spare_peek = False
        iteration.sampler_state = capture_samplers(self.loader)
        restore_samplers(self.loader, iteration.samplers_before)

    def lead(self, iteration: Iteration) -> None:
        """Makes the iteration the leader, and its random state the loader's."""
        if iteration is self.leader:
            return
        if self.leader and not self.leader.closed:
            self.leader.sampler_state = capture_samplers(self.loader)
        if iteration.sampler_state is not None:
            restore_samplers(self.loader, iteration.sampler_state)
        iteration.sampler_state, self.sampler_epochs_set = None, self.sampler_epochs()
        iteration.streams.value = self.streams.value
        self.leader, self.streams, self.spare_peek = iteration, iteration.streams, False
        self.idle_point = ResumePoint(epoch=self.idle_point.epoch)

    def awaits_step(self, since: int) -> bool:
        """Whether there is news for an optimizer whose previous step has that timestamp."""
        return self.undecided_at > max(since, self.decided_at)

    def step_on_open(self, step: Step, since: int) -> int:
        """Finds the open iteration, if any, that the step was on.

        Returns the timestamp of the newest batch that an open iteration has given to the step's models, or 0.
        """
        accepted = False
        if self.awaits_step(since) and (stepped := self.stepped_iteration(max(since, self.decided_at))):
            accepted = self.tied.accepts(step, stepped.record)
            if accepted:
                self.train(stepped)
        if accepted or self.tied.includes(step.models):
            return max((other.yielded_at for other in self.open), default=0)
        return 0

    def stepped_iteration(self, since: int) -> Iteration | None:
        leader = self.leader
        moved = [other for other in self.open if other.yielded_at > since]
        if leader and leader.trained and not leader.closed and not leader.ended:
            if leader in moved:
                return leader
            moved = [other for other in moved if other.grad == leader.grad]
        return max(moved, key=lambda other: (other.grad, not other.is_evaluation, other.yielded_at), default=None)

    def step_on_closed(self, step: Step, since: int, newest_open: int) -> None:
        """Trains an iteration that was over before its step, as in `next(iter(loader))` and `list(loader)`.

        If any loader's open iteration has given the step's models a newer batch, the step is for that one.
        """
        latest = self.latest
        if latest and latest.closed and latest.record.may_train and not latest.trained:
            is_newest = latest.yielded_at > newest_open and not self.stepped_iteration(max(since, self.decided_at))
            if is_newest and self.tied.accepts(step, latest.record):
                latest.ended = True
                self.train(latest)
        if self.tied.includes(step.models):
            self.decided_at = timestamp()

    def note_micro_steps(self) -> None:
        """Trains the iterations on which a step was deferred or skipped, since those reach no optimizer hook."""
        for iteration in list(self.open):
            if iteration.record.has_micro_step and not iteration.trained and not iteration.is_evaluation:
                self.train(iteration)

    def train(self, iteration: Iteration) -> None:
        if not self.trained and iteration.epoch > self.idle_point.epoch:  # the iterations before it were evaluations
            self.uncounted += iteration.epoch - self.idle_point.epoch
            iteration.epoch = self.idle_point.epoch
        iteration.trained = self.trained = True
        self.trained_with_grad = iteration.grad
        self.lead(iteration)

    def state_dict(self) -> dict[str, Any]:
        point = self.point()
        return {
            **(point.start_state or self.random_between_epochs()),
            "seed": self.streams.value,
            "epoch": point.epoch,
            "begun": point.start_state is not None,
            "position": point.position,
            "snapshot": point.snapshot,
            "in loop": point.in_loop,
            "trained": self.trained,
            "trained with grad": self.trained_with_grad,
            "evaluations": self.evaluations,
            "uncounted": self.uncounted,
            "peeks between epochs": self.peeks_between_epochs,
        }

    def random_between_epochs(self) -> dict[str, Any]:
        latest = self.latest
        if latest and latest is not self.leader and not latest.closed and latest.sampler_state is None:
            if not self.counts_untrained(latest):
                return {"random": self.streams.state, "own": latest.samplers_before}
            return {"random": latest.streams.state, "own": capture_samplers(self.loader)}
        return {"random": self.streams.state, "own": capture_samplers(self.loader)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a saved state. The keys that are read with a default are missing from older checkpoints."""
        for other in self.open:
            other.yielded_at, other.sampler_state = 0, capture_samplers(self.loader)
        self.leader = self.latest = None
        self.streams = Streams(state["seed"])
        self.streams.state = state["random"]
        restore_samplers(self.loader, state["own"])
        self.sampler_epochs_set = self.sampler_epochs()
        self.idle_point = ResumePoint(
            epoch=state["epoch"],
            start_state={"random": state["random"], "own": state["own"]} if state["begun"] else None,
            position=state["position"],
            snapshot=state["snapshot"],
            in_loop=state.get("in loop", False),
        )
        self.trained, self.trained_with_grad = state.get("trained", False), state.get("trained with grad", False)
        self.evaluations, self.uncounted = state.get("evaluations", 0), state.get("uncounted", 0)
        self.peeks_between_epochs = state.get("peeks between epochs", False)
        # A script that peeks as it starts does so again when it resumes, where the unbroken run did not.
        self.spare_peek = state["epoch"] > 0 and not self.peeks_between_epochs
