"""Which of a loader's passes are its epochs, and so where a checkpoint resumes.

The *leader* is the pass whose position is the loader's. A pass leads once an optimizer steps on its batches. Until a
loader has been trained on, any pass that is more than a peek leads, so that inference counts epochs and resumes too.
Every other pass is an evaluation, which leaves the position and the order of later epochs as they were, or a peek at
one batch, which uses up a shuffle and nothing else.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from shardwright.data.deal import Hand
from shardwright.data.passes import Pass, Place
from shardwright.data.randomness import capture_own, reseed_own, restore_own, shufflers
from shardwright.distributed.control import digest
from shardwright.distributed.rng import Streams
from shardwright.engines.base import param_info_of
from shardwright.step.optimizer import PreparedOptimizer

_clock = itertools.count(1)
_last_step = 0
_all: "weakref.WeakSet[Progress]" = weakref.WeakSet()
_undecided: "set[weakref.ref[Progress]]" = set()  # those with a pass that the next step may show to be training


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    global _last_step
    if _undecided:
        params = (param for group in optimizer.param_groups for param in group["params"])
        if not isinstance(optimizer, PreparedOptimizer) and not any(param_info_of(param) for param in params):
            return
        while _undecided:
            if progress := _undecided.pop()():
                progress.stepped()
    _last_step = next(_clock)


class Progress:
    def __init__(self, loader: DataLoader[Any], streams: Streams, trains: bool) -> None:
        self.loader, self.streams, self.trains = loader, streams, trains
        self.rest = Place()  # where the loader is while no pass leads
        self.leader: Pass | None = None
        self.latest: Pass | None = None  # the last to begin
        self.open: list[Pass] = []
        self.trained = False
        self.trained_with_grad = False  # then a pass under `no_grad` is known from its start to be an evaluation
        self.evaluations = 0  # that began aside; each has an order of its own
        self.uncounted = 0  # passes that were counted as epochs until training began
        self.peeks_between_epochs = False
        self.spare_peek = False  # the next peek uses up no shuffle
        self.told = self.sampler_epochs()  # as we left them; any other value is the script's
        _all.add(self)
        _watch_steps()

    def place(self) -> Place:
        """Where a checkpoint resumes. Inference may be saved on its first batch, before it can be told from a peek."""
        latest = self.latest
        if not (latest and latest.given and latest.is_peek and self.counts_untrained(latest)):
            return self.settled_place()
        left_by_break = latest.looped and not latest.ended and not self.trains
        return latest.place() if not latest.closed or left_by_break else self.settled_place()

    def settled_place(self) -> Place:
        return self.leader.place() if self.leader else self.rest

    @property
    def epoch(self) -> int:
        latest = self.latest
        if latest and not latest.closed and not latest.aside and not latest.ended and not self.rest.in_loop:
            return latest.epoch
        place = self.place()
        return place.epoch - 1 if place.in_loop else place.epoch

    def counts_untrained(self, current: Pass) -> bool:
        return not self.trained and not current.aside and (current.grad or not self.trains)

    def sampler_epochs(self) -> list[Any]:
        return [getattr(part, "epoch", None) for part in shufflers(self.loader) if hasattr(part, "set_epoch")]

    def set_sampler_epochs(self, epoch: int) -> None:
        if self.sampler_epochs() == self.told:  # or the user has set it
            for part in shufflers(self.loader):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch + self.uncounted)
            self.told = self.sampler_epochs()

    def is_evaluating(self) -> bool:
        """Whether a pass that began now would be inside another, or without the gradients that training has."""
        if self.trained_with_grad and not torch.is_grad_enabled():
            return True
        return any(other.moved and (other.looped or (other.trained and not other.ended)) for other in self.open)

    def leave_loop(self) -> bool:
        """Ends the `for` loop that a checkpoint was taken in on its last batch. False if there is none."""
        if self.leader or not self.rest.in_loop or self.is_evaluating():
            return False
        self.rest = replace(self.rest, in_loop=False)
        return True

    def skip_rest_of_epoch(self, draw: Callable[[Pass], None]) -> None:
        """Ends a resumed epoch that will not be read. `draw` moves the random state as reading it would have."""
        if self.leader or self.leave_loop() or self.rest.opened is None or self.is_evaluating():
            return
        current = self.begin(looped=False)
        draw(current)
        current.ended = current.exhausted = current.spent = True
        self.close(current)

    def begin(self, looped: bool) -> Pass:
        current = self.begin_aside(looped) if self.is_evaluating() else self.begin_in_turn(looped)
        with current.drawing():  # the draw that a DataLoader makes first
            seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.loader.generator)
        current.seed = int(seed)
        self.open.append(current)
        self.latest = current
        return current

    def begin_in_turn(self, looped: bool) -> Pass:
        """Begins the resumed epoch or the next one, since the pass may be training."""
        held = self.latest
        if held and not held.closed and held.is_peek and held.own is None:
            own = capture_own(self.loader)
            self.put_down(held)
            held.own = own
        place = self.settled_place()
        if place.opened and self.leader:  # the script left that epoch unfinished
            place = Place(epoch=place.epoch + 1)
        self.set_sampler_epochs(place.epoch)
        own_before = capture_own(self.loader)
        opened = place.opened or {"random": self.streams.state, "own": own_before}
        if place.opened:
            restore_own(self.loader, opened["own"])
            opened = {**opened, "own": capture_own(self.loader)}
        streams = Streams(self.streams.value)
        streams.state = opened["random"]
        return Pass(
            loader=self.loader,
            streams=streams,
            epoch=place.epoch,
            opened=opened,
            grad=torch.is_grad_enabled(),
            looped=looped,
            resumed=place.opened is not None,
            position=place.position,
            snapshot=place.snapshot,
            own_before=own_before,
        )

    def begin_aside(self, looped: bool) -> Pass:
        """Begins an evaluation, in an order that costs training no random draw."""
        place = self.settled_place()
        if not place.opened:
            self.set_sampler_epochs(place.epoch)
        self.evaluations += 1
        streams = Streams(digest((self.streams.value, "evaluation", self.evaluations)))
        with streams.drawing():  # gives it a state, which a checkpoint needs should the pass be trained on after all
            pass
        own_before = capture_own(self.loader)
        reseed_own(self.loader, streams.value)
        own = capture_own(self.loader)
        restore_own(self.loader, own_before)
        return Pass(
            loader=self.loader,
            streams=streams,
            epoch=place.epoch,
            opened={"random": streams.state, "own": own},
            grad=torch.is_grad_enabled(),
            looped=looped,
            aside=True,
            own=own,
        )

    def advance(self, current: Pass, hand: Hand) -> None:
        current.hand, current.position, current.snapshot, current.ended = hand, hand.position, hand.snapshot, hand.last
        current.given, current.moved = current.given + 1, next(_clock)
        if current is not self.leader or not current.trained:
            _undecided.add(weakref.ref(self))
            if self.counts_untrained(current) and not current.is_peek:
                self.lead(current)

    def close(self, current: Pass) -> None:
        current.closed = True
        self.open.remove(current)
        if (self.counts_untrained(current) and not current.is_peek) or (current.resumed and current.spent):
            self.lead(current)
            if current.resumed and current.ended:  # an epoch that came from a checkpoint is never taken off the count
                self.rest = Place(epoch=current.epoch + 1)
        elif current is not self.leader and current.own is None:
            self.put_down(current)

    def put_down(self, current: Pass) -> None:
        """Takes back what a pass that does not lead has drawn, unless it is a peek: those must differ."""
        if current.is_peek and not current.resumed and not self.rest.in_loop:
            if not self.spare_peek:
                self.streams.state = current.streams.state
                self.peeks_between_epochs |= current.epoch > 0
                return
            self.spare_peek = False
        current.own = capture_own(self.loader)
        restore_own(self.loader, current.own_before)

    def lead(self, current: Pass) -> None:
        if current is self.leader:
            return
        if self.leader and not self.leader.closed:
            self.leader.own = capture_own(self.loader)
        if current.own is not None:
            restore_own(self.loader, current.own)
        current.own, self.told = None, self.sampler_epochs()
        current.streams.value = self.streams.value
        self.leader, self.streams, self.spare_peek = current, current.streams, False
        self.rest = Place(epoch=self.rest.epoch)

    def stepped(self) -> None:
        """Finds the pass, if any, whose batches an optimizer has just stepped on."""
        leader, latest = self.leader, self.latest
        moved = [other for other in self.open if other.moved > _last_step]
        if leader and leader.trained and not leader.closed and not leader.ended:
            if leader in moved:
                return
            moved = [other for other in moved if other.grad == leader.grad]
        if moved:
            self.train(max(moved, key=lambda other: (other.grad, not other.aside, other.moved)))
            return
        # A pass may be over before its step, as in `next(iter(loader))` and `list(loader)`.
        if not (latest and latest.closed and latest.moved and latest.grad) or latest.aside or latest.trained:
            return
        if not any(other.moved > latest.moved for each in _all for other in each.open):  # or the step is for that one
            latest.ended = True
            self.train(latest)

    def train(self, current: Pass) -> None:
        if not self.trained and current.epoch > self.rest.epoch:  # the passes before it were evaluations
            self.uncounted += current.epoch - self.rest.epoch
            current.epoch = self.rest.epoch
        current.trained = self.trained = True
        self.trained_with_grad = current.grad
        self.lead(current)

    def state(self) -> dict[str, Any]:
        place = self.place()
        return {
            **(place.opened or self.random_between_epochs()),
            "seed": self.streams.value,
            "epoch": place.epoch,
            "begun": place.opened is not None,
            "position": place.position,
            "snapshot": place.snapshot,
            "in loop": place.in_loop,
            "trained": self.trained,
            "trained with grad": self.trained_with_grad,
            "evaluations": self.evaluations,
            "uncounted": self.uncounted,
            "peeks between epochs": self.peeks_between_epochs,
        }

    def random_between_epochs(self) -> dict[str, Any]:
        latest = self.latest
        if latest and latest is not self.leader and not latest.closed and latest.own is None:
            if not self.counts_untrained(latest):
                return {"random": self.streams.state, "own": latest.own_before}
            return {"random": latest.streams.state, "own": capture_own(self.loader)}
        return {"random": self.streams.state, "own": capture_own(self.loader)}

    def load(self, state: dict[str, Any]) -> None:
        """The keys that are read with a default are missing from older checkpoints."""
        for other in self.open:
            other.moved, other.own = 0, capture_own(self.loader)
        self.leader = self.latest = None
        self.streams = Streams(state["seed"])
        self.streams.state = state["random"]
        restore_own(self.loader, state["own"])
        self.told = self.sampler_epochs()
        self.rest = Place(
            epoch=state["epoch"],
            opened={"random": state["random"], "own": state["own"]} if state["begun"] else None,
            position=state["position"],
            snapshot=state["snapshot"],
            in_loop=state.get("in loop", False),
        )
        self.trained, self.trained_with_grad = state.get("trained", False), state.get("trained with grad", False)
        self.evaluations, self.uncounted = state.get("evaluations", 0), state.get("uncounted", 0)
        self.peeks_between_epochs = state.get("peeks between epochs", False)
        # A script that peeks as it starts does so again when it resumes, where the unbroken run did not.
        self.spare_peek = state["epoch"] > 0 and not self.peeks_between_epochs
