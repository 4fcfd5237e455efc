"""Which of a block's inputs and outputs have an entry for each token. It is observed, from calls at two lengths."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright.nested import map_tensors, rebuild_sequence

Slot = tuple[str | int, int]  # an argument's name or an output's position, and a tensor's index inside that
Change = Callable[[Slot, torch.Tensor], torch.Tensor]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    output: Any


class TokenDim(NamedTuple):
    dim: int  # counted from the end
    is_flat: bool = False  # it has the tokens of all rows of the batch, one row after another


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Has None for a tensor that stays whole, as a mask over pairs of tokens does."""

    hidden: Slot  # the hidden states, whose length is the sequence's
    inputs: dict[Slot, TokenDim | None]
    outputs: dict[Slot, TokenDim | None]


def layouts_of(block: nn.Module, first: Call, second: Call) -> list[Layout]:
    """Returns the ways to split a block, the likeliest first, given two calls that differ only in their length.

    Positions may be used for each token, and then must be split, or to build a mask, and then must not be.
    """
    inputs, others = (inputs_of(block, call.args, call.kwargs) for call in (first, second))
    varying = {slot: _varying(tensor, others.get(slot)) for slot, tensor in inputs.items()}
    hidden = next((slot for slot, dims in varying.items() if len(dims) == 1 and inputs[slot].is_floating_point()), None)
    if hidden is None:
        return []
    lengths = (inputs[hidden].shape[varying[hidden][0]], others[hidden].shape[varying[hidden][0]])
    outputs, other_outputs = _outputs_of(first.output), _outputs_of(second.output)
    layout = Layout(
        hidden=hidden,
        inputs={slot: _token_dim(tensor, others.get(slot), lengths) for slot, tensor in inputs.items()},
        outputs={slot: _token_dim(tensor, other_outputs.get(slot), lengths) for slot, tensor in outputs.items()},
    )
    whole = {slot: None for slot, where in layout.inputs.items() if where and not inputs[slot].is_floating_point()}
    if not whole:
        return [layout]
    choices = [whole, *({slot: None} for slot in whole if len(whole) > 1)]
    return [layout, *(replace(layout, inputs={**layout.inputs, **choice}) for choice in choices)]


def map_inputs(
    block: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], change: Change
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names = _positional_names(type(block).forward)
    changed = tuple(_map(names[at] if at < len(names) else at, value, change) for at, value in enumerate(args))
    return changed, {name: _map(name, value, change) for name, value in kwargs.items()}


def map_outputs(output: Any, change: Change) -> Any:
    if not isinstance(output, (tuple, list)):
        return _map(0, output, change)
    return rebuild_sequence(output, [_map(position, value, change) for position, value in enumerate(output)])


def inputs_of(block: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[Slot, torch.Tensor]:
    found: dict[Slot, torch.Tensor] = {}
    map_inputs(block, args, kwargs, found.setdefault)
    return found


def _outputs_of(output: Any) -> dict[Slot, torch.Tensor]:
    found: dict[Slot, torch.Tensor] = {}
    map_outputs(output, found.setdefault)
    return found


def _map(name: str | int, value: Any, change: Change) -> Any:
    indices = count()
    return map_tensors(value, lambda tensor: change((name, next(indices)), tensor))


@cache
def _positional_names(forward: Callable[..., Any]) -> list[str]:
    arguments = list(inspect.signature(forward).parameters.values())[1:]
    return [each.name for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _varying(tensor: torch.Tensor, other: torch.Tensor | None) -> list[int]:
    if other is None or other.dim() != tensor.dim():
        return []
    return [dim for dim in range(-tensor.dim(), 0) if tensor.shape[dim] != other.shape[dim]]


def _token_dim(tensor: torch.Tensor, other: torch.Tensor | None, lengths: tuple[int, int]) -> TokenDim | None:
    dims = _varying(tensor, other)
    if other is None or len(dims) != 1:
        return None
    rows = tensor.shape[dims[0]] // lengths[0]
    if (tensor.shape[dims[0]], other.shape[dims[0]]) != (rows * lengths[0], rows * lengths[1]):
        return None
    return TokenDim(dims[0], is_flat=rows > 1)
