"""Gives metrics and predictions their logits under `chunked_loss`."""

from collections.abc import Callable
from typing import Any

from shardwright.transforms.chunked_loss import whole_logits


def prediction_step(
    trainer: Any,
    inner: Callable[..., Any],
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if prediction_loss_only:
        return inner(model, inputs, prediction_loss_only, *args, **kwargs)
    with whole_logits(model):
        return inner(model, inputs, prediction_loss_only, *args, **kwargs)
