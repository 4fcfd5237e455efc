"""Makes one process stand in for several ranks, for `check`: it takes their micro-batches in turn, and accumulates."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from accelerate.scheduler import AcceleratedScheduler
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

import shardwright
from shardwright._compat.patching import patched
from shardwright.cli.patches import around
from shardwright.data.sharder import BatchSharder, LocalBatch
from shardwright.imports import after_import
from shardwright.step import clipping
from shardwright.step.window import Window


class StandIn:
    """Patches loaders to yield every rank's local batch in turn, and windows to be that many times as long.

    A Trainer weights each micro-batch by its share of the step's tokens. So under one, the Trainer's own accumulation
    is lengthened, and windows, schedulers and a loader's length are left alone.
    """

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.under_trainer = False
        self.windows: list[Window] = []
        self.accelerator: Any = None  # the one that ran the latest backward pass

    def install(self) -> None:
        around(BatchSharder, "shard", self._shard)
        around(BatchSharder, "steps", lambda inner, sharder, items: inner(replace(sharder, ranks=self.ranks), items))
        around(Window, "__init__", self._open_window)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            around(torch.nn.utils, name, self._clip_when_due)
        around(clipping, "clip_by_norm", _norm_or_zero)

        around(shardwright.Accelerator, "prepare", self._prepare)
        around(shardwright.Accelerator, "backward", self._backward)
        around(AcceleratedScheduler, "step", self._step_scheduler)
        around(DataLoaderShard, "__len__", self._loader_length)
        after_import("transformers.trainer", lambda module: around(module.Trainer, "compute_loss", self._compute_loss))
        self._take_over_windows()

    def start_trainer(self, initialize: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Stands around `Trainer.__init__`."""

        def train(inner: Any, *args: Any, **kwargs: Any) -> Any:
            steps = trainer.args.gradient_accumulation_steps * self.ranks
            with patched(self, under_trainer=True), patched(trainer.args, gradient_accumulation_steps=steps):
                return inner(*args, **kwargs)

        initialize(trainer, *args, **kwargs)
        around(trainer, "train", train)
        around(trainer, "get_train_dataloader", lambda inner: self._in_turn(inner(), trainer.accelerator))

    def _compute_loss(
        self,
        inner: Any,
        trainer: Any,
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Trainer sums the micro-batches of a loss that ignores the count, where the ranks take their mean."""
        if num_items_in_batch is None or not (self.under_trainer and model.training):
            return inner(trainer, model, inputs, return_outputs, num_items_in_batch)
        loss, outputs = inner(trainer, model, inputs, True, num_items_in_batch / self.ranks)
        return (loss / self.ranks, outputs) if return_outputs else loss / self.ranks

    def _shard(
        self, inner: Any, sharder: BatchSharder, order: Any, position: int, head: list[Any]
    ) -> Iterator[LocalBatch]:
        by_rank = [
            inner(replace(sharder, rank=rank, ranks=self.ranks), items, position, list(head))
            for rank, items in enumerate(itertools.tee(order, self.ranks))
        ]
        return itertools.chain.from_iterable(zip(*by_rank, strict=True))

    def _open_window(self, inner: Any, window: Window, *args: Any) -> None:
        inner(window, *args)
        if not self.under_trainer:
            window.size, window.grad_norm = window.size * self.ranks, torch.zeros(())
            self.windows.append(window)

    def _clip_when_due(self, inner: Any, parameters: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        due = self.under_trainer or any(window.will_step and window.loss_kinds for window in self.windows)
        return inner(parameters, *args, **kwargs) if due else torch.zeros(())

    # Under `Accelerator`, each of accelerate's windows is one rank's share of a step, and one micro-step of ours.

    def _take_over_windows(self) -> None:
        will_step = vars(Window)["will_step"].fget

        def is_due(window: Window) -> Any:
            return None if window in self.windows else vars(window)["is_due"]

        def defer(inner: Any, window: Window) -> None:
            before = window.micro_step
            inner(window)
            if self._is_accumulating():
                window.micro_step = before

        Window.is_due = property(is_due, lambda window, due: vars(window).update(is_due=due))  # type: ignore[assignment]
        Window.will_step = property(lambda window: will_step(window) and not self._is_accumulating())  # type: ignore[method-assign, assignment]
        around(Window, "defer", defer)

    def _is_accumulating(self) -> bool:
        return self.accelerator is not None and not self.accelerator.sync_gradients

    def _backward(self, inner: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if not self.under_trainer:
            self.accelerator, state = accelerator, accelerator.gradient_state
            if state.num_steps > 1 and state.end_of_dataloader and state.sync_with_dataloader:
                for window in self.windows:  # the ranks' short last windows have run together into fewer
                    window.micro_step = window.size - 1
        inner(accelerator, *args, **kwargs)

    def _prepare(self, inner: Any, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        """As for `prepare`, the loader that trains is the first beside an optimizer. Others get no repeated samples."""
        results = inner(accelerator, *objects, **kwargs)
        if len(objects) > 1 and any(isinstance(thing, Optimizer) for thing in objects):
            self._in_turn(next((thing for thing in results if isinstance(thing, DataLoader)), None), accelerator)
        return results

    def _in_turn(self, loader: Any, accelerator: Any) -> Any:
        if isinstance(loader, DataLoaderShard) and not isinstance(loader.dataset, IterableDataset):
            batches = loader.base_dataloader.batch_sampler
            if batches is not None and not isinstance(batches, _InTurn):
                # A Trainer's batches are always even. DataLoader refuses a plain assignment.
                even = accelerator.even_batches or self.under_trainer
                in_turn = _InTurn(batches, self.ranks, accelerator.split_batches, even)
                vars(loader.base_dataloader)["batch_sampler"] = in_turn
        return loader

    def _step_scheduler(self, inner: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        for_each_rank = scheduler.step_with_optimizer and not scheduler.split_batches and not self.under_trainer
        for _ in range(self.ranks if for_each_rank else 1):
            inner(scheduler, *args, **kwargs)

    def _loader_length(self, inner: Any, loader: Any) -> int:
        return inner(loader) if self.under_trainer else -(-inner(loader) // self.ranks)


class _InTurn:
    """The batches that accelerate would give each rank, with the samples that it repeats to make them even."""

    def __init__(self, batches: BatchSampler, ranks: int, split: bool, even: bool) -> None:
        self.batches, self.ranks, self.split, self.even = batches, ranks, split, even

    def __getattr__(self, name: str) -> Any:
        return getattr(self.batches, name)

    def _shards(self, batches: Any) -> list[BatchSamplerShard]:
        return [BatchSamplerShard(batches, self.ranks, rank, self.split, self.even) for rank in range(self.ranks)]

    def __len__(self) -> int:
        return sum(map(len, self._shards(self.batches)))

    def __iter__(self) -> Iterator[list[int]]:
        for row in itertools.zip_longest(*self._shards(_Drawn(self.batches))):
            yield from (batch for batch in row if batch is not None)


class _Drawn:
    """One epoch's batches, which every rank's shard can go through."""

    def __init__(self, sampler: BatchSampler) -> None:
        self.batch_size, self.drop_last = getattr(sampler, "batch_size", None), getattr(sampler, "drop_last", False)
        self.batches = list(sampler)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self.batches)  # copies, since a shard lengthens them


def _norm_or_zero(inner: Any, *args: Any) -> torch.Tensor:
    return torch.zeros(()) if (norm := inner(*args)) is None else norm
