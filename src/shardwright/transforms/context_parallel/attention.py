"""A *region* is the forward of a split block. Inside one, attention runs on all tokens of some heads."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright._compat.attention import SDPA, attention_functions_wrapped
from shardwright._compat.checkpointing import recomputation_wrapped
from shardwright._compat.patching import patched
from shardwright._compat.tensors import version_of
from shardwright.errors import ShardwrightError
from shardwright.transforms.context_parallel.collectives import Partition
from shardwright.transforms.context_parallel.heads import Heads


@dataclass(frozen=True, kw_only=True)
class Region:
    tokens: Partition
    indices: list[tuple[torch.Tensor, torch.Tensor, int]]  # split positions and masks: part, whole and dimension
    returns_weights: bool  # the script has asked for the attention weights
    masks: list[torch.Tensor]  # the block's inputs that are over pairs of tokens
    copies: dict[Hashable, tuple[torch.Tensor, torch.Tensor]]  # that the blocks of one call share, with their sources
    hooks: Callable[[], AbstractContextManager[None]]  # inside it, a hook that was not proved may only look

    def additive(self, mask: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        """Converts a mask once. torch would in each block, and keep each copy, which no rank's share makes smaller."""
        if torch.compiler.is_compiling() or mask.requires_grad or not any(mask is each for each in self.masks):
            return mask
        device_type = query.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else query.dtype
        key = (id(mask), version_of(mask), dtype)
        if key not in self.copies:
            self.copies[key] = (mask, _as_bias(~mask, dtype) if mask.dtype == torch.bool else mask.to(dtype))
        return self.copies[key][1]

    def is_split(self, query: torch.Tensor) -> bool:
        """A query has all tokens where one attention function calls another."""
        if query.shape[-2] not in (self.tokens.own_size, self.tokens.length):
            raise ShardwrightError(
                "context_parallel splits attention over the sequence only, and a block attends over something else, "
                "such as chunks of it.",
                "Express the pattern as a mask that is built outside the blocks, or leave context_parallel out.",
            )
        return query.shape[-2] == self.tokens.own_size


def _as_bias(is_hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -math.inf)


class _Running(threading.local):
    region: Region | None = None


_running = _Running()


def current_region() -> Region | None:
    return _running.region


@contextmanager
def entered(region: Region) -> Iterator[None]:
    """Redirects attention inside the block, and in the backward pass wherever a part of the block is recomputed."""
    outer, _running.region = _running.region, region
    try:
        with ExitStack() as stack:
            if outer is None:
                stack.enter_context(attention_functions_wrapped(_wrap_interface))
                stack.enter_context(recomputation_wrapped(_bind_to_region))
                stack.enter_context(region.hooks())
                stack.enter_context(_Redirect())
            yield
    finally:
        _running.region = outer


def _bind_to_region(function: Callable[..., Any]) -> Callable[..., Any]:
    region = _running.region
    if region is None:
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        with entered(region):
            return function(*args, **kwargs)

    return run


class _Redirect(TorchFunctionMode):
    """Sees torch's attention under whatever name a model has imported it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is SDPA:
            return _scaled_dot_product_attention(*args, **(kwargs or {}))
        if function is F.multi_head_attention_forward:
            return _multi_head_attention(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    kernel: Callable[..., torch.Tensor] = SDPA,
    **kwargs: Any,
) -> torch.Tensor:
    region = _running.region
    if region is not None and attn_mask is not None:
        attn_mask = region.additive(attn_mask, query)
    if region is None or not region.is_split(query):
        return kernel(query, key, value, attn_mask, *args, **kwargs)
    heads = Heads(query.shape[-3], region.tokens)
    mask = None if attn_mask is None else heads.own_mask(attn_mask)
    query, key, value = heads.take(query, key, value)
    output = kernel(query, key, value, mask, *args, **kwargs)
    return heads.give_back(output.transpose(-3, -2)).transpose(-3, -2)


def _multi_head_attention(
    *args: Any,
    attn_mask: torch.Tensor | None = None,
    key_padding_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    **kwargs: Any,
) -> Any:
    """Runs `nn.MultiheadAttention`, which would refuse a mask that is longer than its input. It gives no weights."""
    attention = partial(_scaled_dot_product_attention, kernel=F.scaled_dot_product_attention)  # which may be patched

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _: None, dropout: float, *__: Any) -> Any:
        assert _running.region is not None
        if is_causal and key_padding_mask is None:
            return attention(query, key, value, None, dropout, True)
        masks = []
        if attn_mask is not None:
            masks.append(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, query.shape[:2]))
        if key_padding_mask is not None:
            masks.append(Heads(query.shape[1], _running.region.tokens).own_mask(key_padding_mask[..., None, None, :]))
        biases = [_as_bias(each, query.dtype) if each.dtype == torch.bool else each for each in masks]
        return attention(query, key, value, sum(biases[1:], biases[0]) if biases else None, dropout)

    with patched(F, scaled_dot_product_attention=attend):
        return F.multi_head_attention_forward(*args, **{**kwargs, "need_weights": False})


def _wrap_interface(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_transformers_attention, function)


def _transformers_attention(
    function: Callable[..., Any],
    module: nn.Module,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    region = _running.region
    if region is None or not region.is_split(query):
        return function(module, query, key, value, *args, **kwargs)
    heads = Heads(query.shape[1], region.tokens)
    is_grouped = key.shape[1] < query.shape[1]
    query, key, value = heads.take(query, key, value)
    view = _ModuleView(module, heads, query.shape[1] // key.shape[1] if is_grouped else None)
    args = tuple(_for_own_heads(each, heads, region) for each in args)
    kwargs = {name: _for_own_heads(each, heads, region) for name, each in kwargs.items()}
    output, weights = function(view, query, key, value, *args, **kwargs)
    return heads.give_back(output), heads.join(weights) if region.returns_weights and weights is not None else None


def _for_own_heads(value: Any, heads: Heads, region: Region) -> Any:
    """Returns an attention function's further argument for all tokens of this rank's heads."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dim() == 4:
        return heads.own_mask(value)
    if value.is_floating_point():
        return heads.own(value, 0) if value.dim() == 1 else value
    for part, whole, _ in region.indices:
        if value is part:
            return whole
    for part, _, dim in region.indices:
        if value.shape == part.shape:
            return heads.all_tokens(value, dim)
    return value


class _ModuleView:
    """An attention module as its attention function reads it, with this rank's heads only."""

    def __init__(self, module: nn.Module, heads: Heads, group: int | None) -> None:
        self._module, self._heads, self._group = module, heads, group

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if name == "num_key_value_groups" and self._group is not None:
            return self._group
        if isinstance(value, torch.Tensor) and value.dim() == 1:  # such as attention sinks
            return self._heads.own(value, 0)
        return value
