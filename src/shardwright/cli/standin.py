"""Makes one process stand in for several ranks, for `check`: it takes their micro-batches in turn, and accumulates."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.scheduler import AcceleratedScheduler

from shardwright.data.deal import Dealer, Hand
from shardwright.step import clipping
from shardwright.step.window import Window


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function with `wrapper(function, ...)`, for the rest of this process."""
    inner = getattr(owner, name)
    setattr(owner, name, functools.wraps(inner)(lambda *args, **kwargs: wrapper(inner, *args, **kwargs)))


def stand_in_for(ranks: int) -> None:
    windows: list[Window] = []

    def deal(inner: Any, dealer: Dealer, order: Any, position: int, opening: list[Any]) -> Iterator[Hand]:
        dealers = [replace(dealer, rank=rank, ranks=ranks) for rank in range(ranks)]
        hands = [
            inner(d, own, position, list(opening)) for d, own in zip(dealers, itertools.tee(order, ranks), strict=True)
        ]
        return itertools.chain.from_iterable(zip(*hands, strict=True))

    def open_window(inner: Any, window: Window, *args: Any) -> None:
        inner(window, *args)
        window.size, window.grad_norm = window.size * ranks, torch.zeros(())
        windows.append(window)

    def clip_when_due(inner: Any, parameters: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        due = any(window.will_step and window.loss_kinds for window in windows)
        return inner(parameters, *args, **kwargs) if due else torch.zeros(())

    def norm_or_zero(inner: Any, *args: Any) -> torch.Tensor:
        return torch.zeros(()) if (norm := inner(*args)) is None else norm

    around(Dealer, "deal", deal)
    around(Dealer, "steps", lambda inner, dealer, items: inner(replace(dealer, ranks=ranks), items))
    around(Window, "__init__", open_window)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        around(torch.nn.utils, name, clip_when_due)
    around(clipping, "clip_by_norm", norm_or_zero)
    _stand_in_under_accelerate(ranks)


def _stand_in_under_accelerate(ranks: int) -> None:
    """Our window goes round accelerate's, and a scheduler still steps once for each rank."""

    def step(inner: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        for _ in range(ranks if scheduler.step_with_optimizer and not scheduler.split_batches else 1):
            inner(scheduler, *args, **kwargs)

    def length(inner: Any, loader: Any) -> int:
        return -(-inner(loader) // ranks)

    Window.is_due = property(lambda _: None, lambda *_: None)  # type: ignore[assignment]
    around(AcceleratedScheduler, "step", step)
    around(DataLoaderShard, "__len__", length)
