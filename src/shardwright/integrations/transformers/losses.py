"""Keeps a loss at the scale that it has in one process."""

from collections.abc import Callable
from typing import Any

from shardwright._compat.patching import patched

Method = Callable[..., Any]


def compute_loss(
    trainer: Any, inner: Method, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
) -> Any:
    """Divides `num_items_in_batch` by the number of ranks, where Trainer would multiply the loss by it.

    That is the same for a loss that divides by the count. But a classifier's accepts the count and ignores it, so
    Trainer would multiply a mean.
    """
    ranks = trainer.accelerator.num_processes
    if num_items_in_batch is None or ranks == 1 or not trainer.args.average_tokens_across_devices:
        return inner(model, inputs, return_outputs, num_items_in_batch)
    with patched(trainer.args, average_tokens_across_devices=False):
        return inner(model, inputs, return_outputs, num_items_in_batch / ranks)
