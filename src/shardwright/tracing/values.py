"""The values of small ghosts: computed where they follow from the example, and made up where they depend on weights."""

from contextlib import suppress
from typing import Any

import torch

from shardwright._compat.dispatch import READ_SCALAR, Operator
from shardwright.distributed.device import CPU
from shardwright.nested import map_tensors, tensors_in
from shardwright.tracing.ghosts import LARGEST_VALUE, Ghost

aten = torch.ops.aten
_READING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_CHOOSING = (aten.topk.default, aten.argmax.default, aten.max.dim, aten.sort.default, aten.sort.stable)


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def reads_values(operator: Operator, args: Any) -> bool:
    if operator is aten.index.Tensor:
        return any(map(is_mask, args[1]))
    return any(tag in operator.tags for tag in _READING)


def compute(operator: Operator, args: Any, kwargs: dict[str, Any], contrary: bool = False) -> Any:
    """Runs it on the host. An unknown condition is false, a number 1 and a mask all true, or the contrary."""

    def value_of(tensor: torch.Tensor) -> torch.Tensor:
        value = tensor.known_value() if isinstance(tensor, Ghost) else tensor
        if value is None:
            fill = tensor.dtype is not torch.bool or operator is not READ_SCALAR
            return torch.full((), fill != contrary, dtype=tensor.dtype, device=CPU).expand(tensor.shape)
        return value

    args, kwargs = map_tensors((args, kwargs), value_of)
    return operator(*args, **({**kwargs, "device": CPU} if "device" in kwargs else kwargs))


def follow(
    operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Ghost], written: list[Ghost], result: Any
) -> None:
    """Gives an operator's new tensors their values if they can be known, and updates or forgets those that it wrote."""
    is_known = all(ghost.allocation.values is not None for ghost in inputs)
    made: list[Any] = tensors_in(result) if is_known else []
    is_small = all(ghost.form.nbytes <= LARGEST_VALUE for ghost in made)
    if is_known and is_small and torch.Tag.nondeterministic_seeded not in operator.tags:
        in_order = iter(inputs)
        with suppress(NotImplementedError):  # the CPU lacks some of a device's kernels
            computed = compute(operator, *map_tensors((args, kwargs), lambda _: next(in_order)))
            for ghost, value in zip(made, tensors_in(computed), strict=False):
                ghost.learn(value)
            is_made_up = any(ghost.allocation.is_made_up for ghost in inputs)
            for ghost in (*made, *written):
                ghost.allocation.is_made_up = is_made_up
            return
    for ghost in written:
        ghost.allocation.values = None
    if operator in _CHOOSING and inputs[0].dim():
        _choose_evenly(result[-1] if isinstance(result, tuple) else result, inputs[0].shape[-1])


def _choose_evenly(indexes: Ghost, choices: int) -> None:
    """A router's choice depends on weights. Each expert gets the same number of tokens."""
    if indexes.form.nbytes <= LARGEST_VALUE and choices:
        indexes.learn(torch.arange(indexes.numel(), device=CPU).remainder(choices).view(indexes.shape))
        indexes.allocation.is_made_up = True
