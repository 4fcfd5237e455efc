"""Gives a script whole weights from `trainer.model.state_dict()` once training has ended.

Many scripts end by taking that on every rank, and then reading and saving it on the main rank alone.
"""

import inspect
from collections.abc import Callable
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch import nn

from shardwright.distributed.attendance import all_attend
from shardwright.distributed.world import current_world
from shardwright.engines.full_tensors import holds_shards
from shardwright.engines.whole.suspension import infos_in
from shardwright.step.unsharded import unsharded
from shardwright.transforms.override import Override

Method = Callable[..., Any]
_PLACE = "state_dict()"
_SHARE_OF_FREE_MEMORY = 0.5
# Their calls list keys, pick out an adapter, or are served shard by shard.
_LIBRARIES = frozenset("shardwright torch transformers accelerate deepspeed peft trl sentence_transformers".split())


def train(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(earlier := vars(trainer.model).get("state_dict"), _WholeStateDict):
        earlier.remove()
    result = inner(*args, **kwargs)
    if holds_shards(trainer.model):
        _WholeStateDict(trainer.model, "state_dict")
    return result


class _WholeStateDict(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = inspect.currentframe().f_back.f_globals.get("__name__", "")  # type: ignore[union-attr]
        is_wanted = not (args or kwargs or caller.partition(".")[0] in _LIBRARIES) and holds_shards(self.module)
        if is_wanted and all_attend(current_world().control, _PLACE) and _fits_on_all_hosts(self.module):
            return _read_only_copies(self.module)
        return self.__wrapped__(*args, **kwargs)

    def remove(self) -> None:
        del vars(self.module)[self.name]
        if self.earlier is not None:
            vars(self.module)[self.name] = self.earlier


def _fits_on_all_hosts(model: nn.Module) -> bool:
    world = current_world()
    needed = world.local_size * sum(info.nbytes for info in infos_in(model))
    return bool(world.control.barrier(_PLACE, needed <= _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available)[0])


def _read_only_copies(model: nn.Module) -> dict[str, Any]:
    """An edit would not reach the model, so these are inference tensors, which refuse one. Tied weights stay tied."""
    with unsharded(model, "cpu"):
        state = model.state_dict()
    places = {key: (t.data_ptr(), t.shape, t.stride(), t.dtype) for key, t in state.items() if torch.is_tensor(t)}
    copies: dict[object, torch.Tensor] = {}
    with torch.inference_mode():
        for key, place in places.items():
            if place not in copies:
                copies[place] = state[key].clone()
            state[key] = copies[place]
    return state
