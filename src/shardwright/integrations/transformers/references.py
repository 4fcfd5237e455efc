"""What TRL does with a reference model outside its loss: it may run it ahead of training, or average into it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from shardwright._compat.trl import cache_files
from shardwright.distributed.world import current_world
from shardwright.engines.boundary import engine_of
from shardwright.integrations.transformers.setup import prepare_model
from shardwright.step.unsharded import unsharded

Method = Callable[..., Any]


def precompute(trainer: Any, inner: Method, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    """All ranks read a cache file that the main rank writes. For a dataset in memory, each would name another."""
    prepare_model(trainer)
    with cache_files(dataset, current_world().control.broadcast):
        return inner(dataset, *args, **kwargs)


def add_callback(trainer: Any, inner: Method, callback: Any) -> None:
    """Gives the callback of `sync_ref_model` whole weights, on an engine whose shards a script cannot edit."""
    callbacks = sys.modules.get("trl.trainer.callbacks")
    if callbacks and isinstance(callback, callbacks.SyncRefModelCallback):
        average = callback.sync_target_model

        def average_whole(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
            with ExitStack() as stack:
                for each in filter(_has_opaque_shards, (model, target_model)):
                    stack.enter_context(unsharded(each, "cpu"))
                average(model, target_model, alpha)

        callback.sync_target_model = average_whole
    inner(callback)


def _has_opaque_shards(model: nn.Module) -> bool:
    engine = engine_of(model)
    return engine is not None and engine.capabilities.shards_params and not engine.capabilities.uses_dtensors
