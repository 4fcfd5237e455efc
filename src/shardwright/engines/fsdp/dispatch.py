"""Runs a torch function on sharded tensors, with the result that it has on the full ones.

| the function | runs on | communicates |
|---|---|---|
| reads metadata, or takes the tensor as a template | nothing | nothing |
| is elementwise, on tensors that are sharded alike or in place on one | the shards | nothing |
| reduces all elements | the shards, then their results | one number a rank |
| any other | gathered copies; edits are written back | the tensor |

A custom autograd Function is always given full tensors, since what it computes from them is each rank's own.
"""

from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from shardwright._compat import bypasses, operators
from shardwright._compat.autograd import accumulator_of
from shardwright._compat.dtensor import dtensor_like, replace_shard, shard_of
from shardwright._compat.subclasses import name_of, subclasses_disabled
from shardwright.engines.fsdp import tensors
from shardwright.engines.fsdp.layout import Layout
from shardwright.engines.fsdp.on_full_tensors import run_on_full_tensors
from shardwright.engines.fsdp.on_lists import run_foreach, run_on_all_shards, unscale
from shardwright.engines.fsdp.on_shards import (
    edit_shard,
    reduce,
    reduces_by_shard,
    run_on_shards,
    shard_for,
    stays_sharded,
)
from shardwright.engines.fsdp.tensors import (
    Args,
    Function,
    GatheredTensor,
    Kwargs,
    ShardedTensor,
    is_alike,
    is_recorded,
    is_split,
    weight_of,
)
from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.nested import map_tensors, tensors_in

_OURS = (ShardedTensor, GatheredTensor)
_ACCESSORS = ("__get__", "__set__", "__delete__")


def dispatch(function: Function, args: Args, kwargs: Kwargs) -> Any:
    name, access = name_of(function), getattr(function, "__name__", "")
    if name in operators.GRADIENT and access in _ACCESSORS:
        return _access_gradient(function, *args)
    if name == "register_hook" and isinstance(args[0], ShardedTensor) and not args[0].is_leaf:
        args = args[0], partial(_run_hook, args[0].shard_layout, args[1])
    if name in operators.RESHAPING_IN_PLACE and isinstance(args[0], _OURS):
        return _reshape_in_place(function, name, args, kwargs)
    if name in operators.METADATA or (access in _ACCESSORS and name not in operators.COMPUTED_ATTRIBUTES):
        with subclasses_disabled():
            return function(*args, **kwargs)
    if access == "__set__":
        return _assign_data(function, *args)
    if function in (torch.autograd.backward, torch.autograd.grad):
        return _differentiate(function, args, kwargs)
    return _compute(function, name, args, kwargs)


def _compute(function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    operands = tensors_in((args, kwargs))
    sharded = next((each for each in operands if isinstance(each, ShardedTensor) and is_split(each)), None)
    if name in operators.ALIASING:
        if isinstance(args[0], ShardedTensor) and not operators.in_custom_function():
            return _alias(args[0])
        function = torch.Tensor.detach  # `.data` would hide its edits from the version counter
    elif name == operators.UNSCALE:
        return unscale(function, *args)
    elif name in operators.FUSED_STEPS:
        return run_on_all_shards(function, True, args, kwargs)
    elif name.startswith(operators.FOREACH):
        return run_foreach(function, name, args, kwargs)
    elif sharded is not None and not operators.in_custom_function() and kwargs.get("out") is None:
        edits = name in operators.ELEMENTWISE_IN_PLACE and operands[0] is sharded
        if edits and not any(is_recorded(each) for each in operands):
            return edit_shard(function, sharded, args, kwargs)
        if name in operators.ELEMENTWISE and stays_sharded(function, name, sharded, operands, args, kwargs):
            return run_on_shards(function, sharded, args, kwargs)
        if name in (*operators.REDUCTIONS, "mean") and reduces_by_shard(name, sharded, args, kwargs):
            return reduce(function, name, sharded, args[1:], kwargs)
    return run_on_full_tensors(function, name, args, kwargs)


def _reshape_in_place(function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(args[0], ShardedTensor):
        raise ShardwrightError(
            f"{name} cannot change the shape of {args[0].shard_layout.path}, or of a tensor that is sharded like it.",
            "Use the operator that returns a new tensor, or call it on `.full_tensor()`.",
        )
    with subclasses_disabled():
        return function(*args, **kwargs)


# Attributes


def _access_gradient(function: Function, tensor: torch.Tensor, *values: torch.Tensor | None) -> Any:
    is_replacing = function.__name__ != "__get__"
    if is_replacing and values and isinstance(values[0], ShardedTensor):
        tensors.complete_if_gradient(values[0])  # an alias of the gradient must not lose what is still to be reduced
    if isinstance(tensor, ShardedTensor) and values and not isinstance(values[0], (DTensor, type(None))):
        shard = tensor.shard_layout.mean_shard(values[0].expand(tensor.shape))
        values = (dtensor_like(tensor, shard.to(tensor.device)),)
    with subclasses_disabled():
        weight = weight_of(tensor) if is_replacing and isinstance(tensor, ShardedTensor) else None
        if weight and weight.param is tensor:
            weight.before_gradient_is_replaced()
        gradient = function(tensor, *values)
    if isinstance(tensor, ShardedTensor) and type(gradient) is DTensor:
        return tensors.adopt(gradient, tensor.shard_layout)
    return gradient


def _alias(tensor: ShardedTensor) -> ShardedTensor:
    tensors.complete_if_gradient(tensor)  # which may give it other memory
    alias = tensors.like(tensor, shard_of(tensor).detach())
    if weight := weight_of(tensor):
        alias.weight_ref, weight.aliases[id(alias)] = tensor.weight_ref, alias
    return alias


def _assign_data(function: Function, tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Copies the value in, since FSDP keeps the memory. Earlier aliases keep the old values, as in one process."""
    if not isinstance(tensor, ShardedTensor):
        assert isinstance(tensor, GatheredTensor)
        tensor.source = None
        with subclasses_disabled():
            function(tensor, value.full_tensor() if isinstance(value, (DTensor, GatheredTensor)) else value)
        return
    layout, weight = tensor.shard_layout, weight_of(tensor)
    if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise ShardwrightError(
            f"{layout.path} is sharded, and its `.data` cannot be replaced with a tensor of another shape or dtype: "
            f"{tuple(tensor.shape)} {dtype_text(tensor.dtype)} with {tuple(value.shape)} {dtype_text(value.dtype)}.",
            "Resize or cast it before prepare().",
        )
    if is_alike(value, tensor) and shard_of(value).untyped_storage() is shard_of(tensor).untyped_storage():
        return  # the end of `weight.data += x`
    with torch.no_grad():
        values = shard_for(tensor, value)
    if weight and weight.param is tensor and (aliases := list(weight.aliases.values())):
        old = tensors.read_shard(tensor).clone()
        for alias in aliases:
            replace_shard(alias, old.detach())
            alias.weight_ref = None
        weight.aliases.clear()
    tensors.write_shard(tensor, values)


# Autograd


def _run_hook(layout: Layout, hook: Function, gradient: torch.Tensor) -> torch.Tensor | None:
    """Lets a hook on an elementwise function of a weight mix its gradient with plain tensors."""
    if not isinstance(gradient, DTensor):
        return hook(gradient)
    sharded = tensors.adopt(dtensor_like(gradient, shard_of(gradient)), layout)
    result = hook(sharded)
    return None if result is None else dtensor_like(gradient, shard_for(sharded, result).contiguous())


def _apply_function(apply: Function, args: Args, kwargs: Kwargs) -> Any:
    return run_on_full_tensors(apply, "apply", args, kwargs)


def _refuse_as_data(value: ShardedTensor) -> None:
    raise ShardwrightError(
        f"{value.shard_layout.path}, or a tensor that is sharded like it, cannot become a plain tensor's `.data`.",
        "Assign its `.full_tensor()`, or use `.data.copy_()`.",
    )


def _differentiate(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Puts graph edges in the place of our tensors, so that the pass itself runs with subclasses enabled."""

    def edges(tensor: Any) -> list[Any]:
        if not isinstance(tensor, _OURS):
            return [tensor]
        weight = weight_of(tensor) if isinstance(tensor, ShardedTensor) else None
        if weight and function is torch.autograd.grad:
            raise ShardwrightError(
                f"autograd.grad() cannot give the gradient of {weight.param.shard_layout.path}, which is sharded.",
                "Run the forward pass and autograd.grad() inside `with sw.unsharded(model):`, or call backward() and "
                "read `.grad`.",
            )
        with subclasses_disabled():
            if not tensor.requires_grad:
                return [tensor.as_subclass(torch.Tensor) if weight is None else shard_of(tensor)]  # torch refuses it
            if weight is None:
                return [get_gradient_edge(tensor)]
            return [torch.autograd.graph.GradientEdge(accumulator_of(leaf), 0) for leaf in weight.leaves()]

    outputs = map_tensors(args[0], lambda each: each.full_tensor() if isinstance(each, _OURS) else each)
    inputs = args[1] if function is torch.autograd.grad else kwargs.pop("inputs", None)
    return function(outputs, **kwargs, inputs=inputs and [edge for each in inputs for edge in edges(each)])


tensors.set_dispatch(torch.compiler.disable(dispatch))
bypasses.apply_functions_through(ShardedTensor, torch.compiler.disable(_apply_function))
bypasses.before_assignment_to_data(ShardedTensor, _refuse_as_data)
