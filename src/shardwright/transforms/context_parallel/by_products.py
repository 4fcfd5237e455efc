"""What a block leaves beside its output: entries in a cache or an argument, and outputs that transformers collects."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardwright._compat.attention import collected_outputs
from shardwright.errors import ShardwrightError
from shardwright.transforms.context_parallel.collectives import Partition
from shardwright.transforms.context_parallel.split_tensor import as_whole


def is_empty(cache: Any) -> bool:
    """Whether adding keys to the cache would return just those. A static one returns all of its slots."""
    return hasattr(cache, "layers") and not cache.is_compileable and cache.get_seq_length() == 0


class _Updates:
    def __init__(self) -> None:
        self.calls: list[tuple[torch.Tensor, torch.Tensor, Any, Any]] = []

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((key_states, value_states, args, kwargs))
        return key_states, value_states


@contextmanager
def caching_whole(cache: Any, tokens: Partition) -> Iterator[None]:
    """Gives an empty cache the whole sequence's keys and values, which are not joined until they are read."""
    updates = _Updates()
    cache.update = updates.update
    try:
        yield
    finally:
        del cache.update
    for keys, values, args, kwargs in updates.calls:
        cache.update(as_whole(keys, tokens, -2), as_whole(values, tokens, -2), *args, **kwargs)


def wants_attention_weights(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("output_attentions") is True or "attentions" in collected_outputs()


@contextmanager
def collecting_whole(batch: torch.Size, tokens: Partition) -> Iterator[None]:
    """Makes whole what the model collects from inside a block, such as router logits. Attention weights are so."""
    lists = {name: values for name, values in collected_outputs().items() if name != "attentions"}
    counts = {name: len(values) for name, values in lists.items()}
    yield
    for name, values in lists.items():
        values[counts[name] :] = [_whole(name, each, batch, tokens) for each in values[counts[name] :]]


def _whole(name: str, part: torch.Tensor | None, batch: torch.Size, tokens: Partition) -> torch.Tensor | None:
    if part is None:
        return None
    if part.dim() > len(batch) + 1 and part.shape[: len(batch) + 1] == (*batch, tokens.own_size):
        return as_whole(part, tokens, len(batch))
    if part.shape[:1] == (math.prod(batch) * tokens.own_size,):
        return tokens.join(part.unflatten(0, (-1, tokens.own_size)), 1).flatten(0, 1)
    raise ShardwrightError(
        f"context_parallel cannot join the model's {name}, which do not have an entry for each token.",
        f"Leave output_{name} off, or call the model inside sw.unsharded(model).",
    )
