"""Whole tensors, from the parts that ranks keep, and back."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright.engines.base import Engine
from shardwright.engines.contents import survey_prepared
from shardwright.engines.weights import Weight, weight_of
from shardwright.nested import local, raw_bytes
from shardwright.planning.plan import span_of
from shardwright.runtime.world import World


def average(tensors: list[torch.Tensor], here: World) -> None:
    """Replaces each with its mean over ranks, in one collective for each dtype."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors) if here.size > 1 else ():
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.reshape(-1) for tensor in alike]).div_(here.size)
        dist.all_reduce(flat, group=here.group)
        for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def on_main(weight: Weight, part: torch.Tensor | None = None) -> torch.Tensor | None:
    """A copy of the whole weight in the main rank's host memory. All ranks call it."""
    engine = weight.engine
    here, part = engine.here, engine.part(weight) if part is None else part
    if not weight.split or here.size == 1:
        shape = weight.shape if weight.split else part.shape
        return part.as_subclass(torch.Tensor).to("cpu", copy=True).reshape(shape) if here.is_main else None
    spans = [span_of(weight.shape, engine.traits.weights, rank, engine.shards) for rank in range(engine.shards)]
    if not here.is_main:
        if here.rank < engine.shards and part.numel():
            dist.send(raw_bytes(part.cpu()), 0, here.peers.group)
        return None
    whole = torch.empty(weight.shape.numel(), dtype=part.dtype, device="cpu")
    whole[: spans[0][1]] = part.reshape(-1)
    for rank, (start, stop) in enumerate(spans):
        if rank and stop > start:
            dist.recv(raw_bytes(whole[start:stop]), rank, here.peers.group)
    return whole.view(weight.shape)


def entries(module: nn.Module) -> dict[str, Any]:
    """The state dict of a model, or of a part of one, with its `Weight` in place of each prepared parameter."""
    # A state dict hook may hand on a parameter's `detach()`, which has a whole value only if the weight is not split.
    by_key = {key: found.tensor for found in survey_prepared(module) for key in found.saved}
    split = {key: weight for key, tensor in by_key.items() if (weight := weight_of(tensor)) and weight.split}
    items = {}
    for key, value in type(module).state_dict(module, keep_vars=True).items():
        weight = weight_of(value) if isinstance(value, torch.Tensor) else None
        items[key] = weight or split.get(key, value)
    return items


def whole_items(items: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries on the host, one at a time. All ranks iterate; only the main rank's values mean anything."""
    for key, value in items.items():
        if isinstance(value, Weight):
            yield key, on_main(value)
        else:
            yield key, local(value).to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def write(weight: Weight, whole: torch.Tensor) -> None:
    part = weight.engine.part(weight)
    part.copy_(whole.reshape(-1)[slice(*weight.span)].view(part.shape))


def load_whole(engine: Engine, state: Any, strict: bool = True, assign: bool = False) -> Any:
    """`load_state_dict` for a model whose weights are split: each rank takes its part of the whole tensors."""
    state, taken = dict(state), []
    found = [(each, weight_of(each.tensor)) for each in survey_prepared(engine.module)]
    weights = {key: weight for each, weight in found if weight and weight.engine is engine for key in each.saved}
    for key, weight in weights.items():
        value = state.get(key)
        if isinstance(value, torch.Tensor) and local(value).shape == value.shape == weight.shape:
            taken.append((weight, local(state.pop(key)), key))
    done = {key for *_, key in taken}
    with engine.editing(), torch.no_grad():
        report = nn.Module.load_state_dict(engine.module, state, strict=False)
        report.missing_keys[:] = [key for key in report.missing_keys if key not in done]
        if strict and (report.missing_keys or report.unexpected_keys):
            raise RuntimeError(f"Error(s) in loading state_dict for {type(engine.module).__name__}: {report}")
        for weight, value, _ in taken:
            write(weight, value)
    return report
