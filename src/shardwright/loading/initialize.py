"""Runs a meta model's own initializers, one block at a time, so that the whole model never exists."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import nn

from shardwright._compat.layers import INITIALIZERS
from shardwright._compat.modules import (
    buffer_table,
    parameter_table,
    put_tensor,
)
from shardwright._compat.pretrained import (
    INIT_WEIGHTS,
)
from shardwright.distributed.control import digest
from shardwright.distributed.rng import Streams
from shardwright.errors import ShardwrightError, listing
from shardwright.nested import raw_bytes
from shardwright.paths import ancestors, display_path
from shardwright.planning.plan import ModelPlan
from shardwright.planning.tensor_info import TensorInfo


def initialize(
    model: ModelPlan, wanted: list[TensorInfo], seed: int, take: Callable[[TensorInfo, torch.Tensor], None]
) -> None:
    """Hands each wanted tensor's whole value to `take`. The model is left as it was."""
    with closing(_values(model, wanted, seed)) as values:  # type: ignore[type-var]
        unfilled = []
        for info, value in values:
            if value is None or _is_blank(value):
                unfilled.append(display_path(info.path))
            elif not unfilled:
                take(info, value)
    if unfilled:
        raise ShardwrightError(
            f"nothing fills {listing(unfilled)}: on the meta device, in no weights file, and set by no initializer.",
            "Pass weights=, set it in its module's reset_parameters(), or build it with device='cpu'.",
            _transformers_advice(model),
        )


def _transformers_advice(model: ModelPlan) -> str:
    version = getattr(sys.modules.get("transformers"), "__version__", "")
    kinds = map(type, model.survey.by_fqn.values())
    if version.startswith("4.") and any(kind.__module__.startswith("transformers.") for kind in kinds):
        return f"transformers {version} cannot initialize some buffers that 5 can: pip install 'transformers>=5'"
    return ""


def _values(model: ModelPlan, wanted: list[TensorInfo], seed: int) -> Iterator[tuple[TensorInfo, torch.Tensor | None]]:
    blocks, modules = set(model.blocks), model.survey.by_fqn

    def block_of(fqn: str) -> str:
        return next((above for above in ancestors(fqn) if above in blocks), "")

    members: dict[str, list[str]] = {}
    for fqn in reversed(modules):  # a parent's initializer overrides its children's
        members.setdefault(block_of(fqn), []).append(fqn)
    by_block: dict[str, list[TensorInfo]] = {}
    for info in wanted:
        by_block.setdefault(block_of(info.fqn), []).append(info)
    # An initializer sets all of its module's tensors, so the others are replaced by empty ones meanwhile.
    tables = [
        (table, dict(table)) for module in modules.values() for table in (parameter_table(module), buffer_table(module))
    ]
    try:
        for info in model.survey.tensors:
            _stand_in(info, "meta")
        for block, tensors in by_block.items():
            for info in tensors:
                _stand_in(info, "cpu")
            above = {fqn for info in tensors for fqn in ancestors(info.fqn)}
            outer = [fqn for fqn in ancestors(block)[1:] if fqn in modules]
            with Streams(digest((seed, block))).drawing(), torch.no_grad(), torch.device("cpu"):
                for fqn in (*(fqn for fqn in members[block] if fqn in above), *outer):
                    _run_initializers(fqn, modules)
            for info in tensors:
                owners = info.owners
                yield info, getattr(*owners[0]).detach() if owners else None
                _stand_in(info, "meta")
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)


def _stand_in(info: TensorInfo, device: str) -> None:
    value = torch.empty(info.tensor.shape, dtype=info.tensor.dtype, device=device)
    if device != "meta":
        raw_bytes(value).fill_(0xFF)  # NaN in every floating dtype
    value = nn.Parameter(value, requires_grad=False) if info.kind == "parameter" else value
    for owner, name in info.owners:
        put_tensor(owner, name, value)


def _is_blank(value: torch.Tensor) -> bool:
    if value.is_meta or value.numel() == 0:
        return value.is_meta
    return bool(value.isnan().any() if value.is_floating_point() else (raw_bytes(value) == 0xFF).all())


def _run_initializers(fqn: str, modules: dict[str, nn.Module]) -> None:
    module: Any = modules[fqn]
    kind = type(module)
    for name in (*INITIALIZERS, "init_weights"):
        # transformers' `init_weights` covers the whole model, and ties it too.
        if _takes(kind, name, 0) and not (name == "init_weights" and hasattr(kind, INIT_WEIGHTS)):
            getattr(module, name)()
    owners = (modules[above] for above in ancestors(fqn) if above in modules)
    owner: Any = next((owner for owner in owners if _takes(type(owner), INIT_WEIGHTS, 1)), None)
    if owner is not None:
        getattr(owner, INIT_WEIGHTS)(module)
    if _takes(kind, "reset_lora_parameters", 2):
        for adapter in module.r:
            module.reset_lora_parameters(adapter, True)
    _fill_rotary_frequencies(module)


def _fill_rotary_frequencies(module: Any) -> None:
    """transformers 4 computes them in the constructor alone, with a function that it leaves on the module."""
    frequencies = buffer_table(module).get("inv_freq")
    if frequencies is None or frequencies.is_meta or not {"rope_init_fn", "config"} <= vars(module).keys():
        return
    if _is_blank(frequencies):
        computed, _ = module.rope_init_fn(module.config, frequencies.device)
        if computed.shape == frequencies.shape:
            frequencies.copy_(computed)


def _takes(kind: type, name: str, count: int) -> bool:
    function = inspect.getattr_static(kind, name, None)
    if not callable(function):
        return False
    try:
        inspect.signature(getattr(kind, name)).bind(*[None] * (count + (not isinstance(function, staticmethod))))
    except TypeError:
        return False
    return True
