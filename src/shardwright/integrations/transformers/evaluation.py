"""Makes each sample count once in an evaluation, in the loss as well as in the predictions.

accelerate fills up the last step with the first samples. It drops their predictions, but they are in the losses. Here
the *tail*, the samples that do not fill a step, takes up to two steps instead: one for its full batches, and one for
its short batch. A rank without a batch repeats rank 0's, so all ranks have equally many rows, and is not counted.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard

from shardwright._compat import trainer as private
from shardwright._compat.patching import patched
from shardwright.distributed.world import current_world
from shardwright.integrations.transformers.accelerator import TailStep
from shardwright.integrations.transformers.setup import prepare_model

Method = Callable[..., Any]
Batch = list[int]  # indexes into the dataset


def evaluation_loop(trainer: Any, inner: Method, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    prepare_model(trainer)
    accelerator = trainer.accelerator
    with _with_exact_tail(trainer, dataloader) as loader:
        # Seq2SeqTrainer keeps all that it gathers, since a sample may generate several rows.
        if trainer.gather_function == accelerator.gather and accelerator.num_processes > 1:
            is_stream = not hasattr(getattr(loader, "dataset", None), "__len__")
            trainer.gather_function = accelerator.gather_for_metrics if is_stream else accelerator.gather_new
        return inner(loader, *args, **kwargs)


def count_items(trainer: Any, inner: Method, batch_samples: list[Any], device: torch.device) -> Any:
    step = trainer.accelerator.tail_step
    if step is None or not trainer.args.average_tokens_across_devices:
        return inner(batch_samples, device)
    return step.items


@contextmanager
def _with_exact_tail(trainer: Any, loader: Any) -> Iterator[Any]:
    shard: Any = getattr(loader, "batch_sampler", None)
    if not _has_tail(loader, shard):
        yield loader
        return
    ranks = shard.num_processes
    batches = current_world().control.broadcast(list(shard.batch_sampler))  # the sampler may shuffle
    if not _is_regular(batches, shard.batch_size, len(loader.dataset)):
        yield loader
        return
    rows = _rows_of_a_rank(shard)
    batches = [batch[first : first + rows] for batch in batches for first in range(0, len(batch), rows)]
    start = len(loader.dataset) // (rows * ranks) * ranks
    full = [batch for batch in batches[start:] if len(batch) == rows]
    steps = [step for step in (full, batches[start + len(full) :]) if step]
    filled = [batch for step in steps for batch in step + [step[0]] * (ranks - len(step))]
    try:
        with (
            patched(shard, batch_sampler=batches[:start] + filled, batch_size=None),
            patched(shard, even_batches=False, split_batches=False),
            patched(trainer.args, per_device_eval_batch_size=rows),  # by which Trainer weights a rank's loss
        ):
            yield _Loader(trainer, loader, steps)
    finally:
        trainer.accelerator.tail_step = None


def _has_tail(loader: Any, shard: Any) -> bool:
    if not isinstance(shard, BatchSamplerShard) or shard.drop_last or not shard.batch_size:
        return False
    return shard.num_processes > 1 and len(loader.dataset) % (_rows_of_a_rank(shard) * shard.num_processes) > 0


def _rows_of_a_rank(shard: Any) -> int:
    return shard.batch_size // shard.num_processes if shard.split_batches else shard.batch_size


def _is_regular(batches: list[Batch], size: int, samples: int) -> bool:
    """Whether only the last batch is short, and the sampler neither repeats samples, as GRPO's does, nor drops any."""
    return sum(map(len, batches)) == samples and all(len(batch) == size for batch in batches[:-1])


class _Loader:
    """Stands for the loader, and tells the accelerator when a step of the tail begins."""

    def __init__(self, trainer: Any, loader: Any, steps: list[list[Batch]]) -> None:
        self.trainer, self.loader, self.steps = trainer, loader, steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        yield from islice(batches, len(self) - len(self.steps))
        tail = list(islice(batches, len(self.steps)))
        items = self.count_items(tail)
        for step, batch in zip(self.steps, tail, strict=True):
            self.loader.end_of_dataloader = step is self.steps[-1]
            self.trainer.accelerator.tail_step = TailStep(ranks=len(step), rows=len(step[0]), items=items(step))
            yield batch
        yield from batches  # nothing, but the loader ends in order

    def count_items(self, tail: list[Any]) -> Callable[[list[Batch]], torch.Tensor | None]:
        """Returns each step's `num_items_in_batch`, such that the tail's loss is that of one batch of all its samples.

        Trainer multiplies a rank's summed loss by the number of ranks, divides by this, and weights it by its rows.
        """
        trainer, accelerator = self.trainer, self.trainer.accelerator
        count = getattr(trainer, private.COUNT_ITEMS)
        with patched(trainer.args, average_tokens_across_devices=False):
            counts = [count([batch], accelerator.device) for batch in tail]
        if counts[0] is None:
            return lambda _: None
        mine = sum(
            each * (accelerator.process_index < len(step)) for each, step in zip(counts, self.steps, strict=True)
        )
        total = accelerator.reduce(mine, "sum")
        rows = sum(len(batch) for step in self.steps for batch in step)
        return lambda step: total * accelerator.num_processes * len(step[0]) / rows
