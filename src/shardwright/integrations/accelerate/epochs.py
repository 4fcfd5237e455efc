"""Brings the ranks together at the start of an epoch, while weights are sharded.

Scripts often sample or export on the main rank alone between two epochs. With sharded weights that rank then waits for
the others' shards, while they wait in the broadcast with which accelerate's loader shares its shuffle. Neither
collective says what it is for, so both would wait until the timeout. A barrier before the broadcast names both.
"""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

from shardwright._compat import accelerate_state
from shardwright.distributed.world import current_world
from shardwright.engines.full_tensors import holds_shards

_HINT = (
    "With sharded weights, every rank must run the model and read its weights, also to sample or to export. Take that "
    "out of `if accelerator.is_main_process:`, or keep the weights whole with DDP or ZeRO 1 or 2."
)


def meet_before_each_epoch(loader: Any, accelerator: Any) -> None:
    """Leaves alone a loader that broadcasts nothing, since one rank may go through that by itself."""
    if type(rng_types := getattr(loader, "rng_types", None)) is list and rng_types:
        loader.rng_types = _SharedGenerators(rng_types, accelerator)


class _SharedGenerators(list[Any]):
    """A loader's `rng_types`. It goes through them to broadcast each, as does its copy from `skip_first_batches`."""

    def __init__(self, rng_types: list[Any], accelerator: Any) -> None:
        super().__init__(rng_types)
        self.accelerator, self.thread = weakref.ref(accelerator), threading.get_ident()

    def __iter__(self) -> Iterator[Any]:
        accelerator = self.accelerator()
        models = accelerate_state.models_of(accelerator) if accelerator else []
        if threading.get_ident() == self.thread and any(map(holds_shards, models)):  # the channel is for one thread
            current_world().control.barrier("the start of an epoch", hint=_HINT)
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)
