"""The iterator of a prepared loader, and what follows from reading several side by side, as `zip` does.

- They do not shuffle alike, even if their loaders were prepared from one random state.
- When one runs out and the others are dropped, the epoch is over for all, however long their loaders are.
"""

import sys
import threading
import weakref
from collections.abc import Generator
from typing import Any

from torch.utils.data import DataLoader

from shardwright.data.iteration import Iteration
from shardwright.data.loops import is_for_loop
from shardwright.data.state import LoaderState


class _ThisThread(threading.local):
    """Finds the iterators that a thread has made. What other threads do meanwhile differs from rank to rank."""

    def __init__(self) -> None:
        self.iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()


_this_thread = _ThisThread()


class LoaderIterator:
    """Yields one iteration's batches. The iteration begins at the first `next`."""

    def __init__(self, state: LoaderState, prepared: DataLoader[Any]) -> None:
        self.state, self.prepared = state, prepared
        self.iteration: Iteration | None = None
        self.batches: Generator[Any, None, None] | None = None
        self.done = False
        self.outlasted = False  # an iterator that was read side by side with it has run out
        # Two iterators are peers if both were made before either was read.
        self.peers = weakref.WeakSet(other for other in _this_thread.iterators if other.iteration is None)
        for other in self.peers:
            other.peers.add(self)
        _this_thread.iterators.add(self)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        if self.done:
            raise StopIteration
        self.outlasted = False
        try:
            if self.batches is None:
                in_for_loop = is_for_loop(sys._getframe().f_back)
                if in_for_loop and self.state.epochs.leave_loop():
                    raise StopIteration
                self.begin(in_for_loop)
            assert self.batches is not None and self.iteration is not None
            batch = next(self.batches)
        except StopIteration:
            self.run_out()
            raise
        if self.iteration.ended:
            self.iteration.in_for_loop = is_for_loop(sys._getframe().f_back)
        return batch

    @property
    def yielded(self) -> int:
        return self.iteration.yielded if self.iteration else 0

    def begin(self, in_for_loop: bool) -> None:
        self.state.epochs.note_micro_steps()
        self.state.shuffle_unlike(self.just_begun())
        self.iteration = self.state.epochs.begin(self.prepared, in_for_loop)
        self.batches = self.state.batches(self.prepared, self.iteration)

    def just_begun(self) -> list[Iteration]:
        """Returns the iterations of other shuffling loaders whose first batch waits to be paired with this one's."""
        others = [other for other in _this_thread.iterators if other.state is not self.state]
        begun = [other.iteration for other in others if other.iteration and other.state.may_shuffle]
        return [
            other
            for other in begun
            if other.yielded == 1
            and other.yielded_at > self.state.prepared_at
            and other.record.thread == threading.get_ident()
            and not (other.closed or other.resumed or other.trained or other.record.has_micro_step)
        ]

    def was_followed_by(self, other: "LoaderIterator") -> bool:
        """Whether the other has yielded as many batches, or one more, and the newest after this one's newest."""
        if not self.yielded <= other.yielded <= self.yielded + 1:
            return False
        if self.iteration is None or other.iteration is None:
            return True
        return other.iteration.yielded_at >= self.iteration.yielded_at

    def run_out(self) -> None:
        self.done = True
        if self.iteration is not None and not self.iteration.exhausted:  # it has raised
            return
        for other in list(self.peers):
            if other.done or not self.was_followed_by(other):
                continue
            other.outlasted = True
            if other.iteration is not None:
                other.iteration.used_up = not self.yielded
                if other.iteration.ended:
                    other.close()

    def close(self) -> None:
        """Ends the iteration, as dropping the iterator does."""
        if self.done:
            return
        self.done = True
        if self.outlasted and self.iteration is None:
            self.state.epochs.skip_rest_of_epoch(self.prepared, self.state.source.fast_forward)
        elif self.outlasted and self.iteration is not None:
            self.iteration.ended = self.iteration.exhausted = True
        if self.batches is not None:
            self.batches.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()
