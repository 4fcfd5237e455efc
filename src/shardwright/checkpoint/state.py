"""A model's weights as full tensors."""

from typing import Any

from torch import nn

from shardwright.checkpoint.alone import is_whole
from shardwright.distributed.world import world_rank
from shardwright.engines.base import Engine, param_info_of
from shardwright.engines.boundary import engine_of
from shardwright.engines.four_bit_state import with_quant_states
from shardwright.engines.full_tensors import entries, full_items
from shardwright.errors import ShardwrightError
from shardwright.nested import map_tensors
from shardwright.step.audit import all_are_here, audit
from shardwright.step.changes import adopt_new_parameters, refresh_records
from shardwright.transforms.wrappers import unwrap


def state_dict(model: nn.Module) -> dict[str, Any]:
    """Gathers the model's state dict on the main rank. With sharded parameters, every rank must call it.

    Args:
        model: A model, prepared or not, a part of one, or a container of some.

    Returns:
        Full CPU tensors under the model's own keys on the main rank, and `{}` on the others.

    Example:
        weights = sw.state_dict(model)
    """
    if not isinstance(model, nn.Module):
        raise ShardwrightError(f"state_dict() takes a model, not a {type(model).__name__}.")
    engines = engines_in(model)
    if not engines or is_whole(model):
        if world_rank() and not is_whole(model):
            return {}
        return map_tensors(dict(unwrap(model).state_dict()), lambda t: t.to("cpu", copy=True))
    mesh, sharded = engines[0].mesh, any(engine.capabilities.shards_params for engine in engines)
    for engine in engines:
        refresh_records(engine)
    if sharded:
        mesh.control.barrier("state_dict()", hint="The weights are sharded, so every rank must call it.")
    if sharded or all_are_here(engines[0], "state_dict()"):
        before_storing(engines, "state_dict()")
    if not (sharded or mesh.is_main):
        return {}
    items = entries(unwrap(model))
    first = {id(value): key for key, value in reversed(items.items())}  # tied weights stay one tensor
    full = dict(full_items({key: value for key, value in items.items() if first[id(value)] == key}))
    state = {key: full[first[id(value)]] for key, value in items.items()}
    return with_quant_states(state, items) if mesh.is_main else {}


def engines_in(model: nn.Module) -> list[Engine]:
    """Returns the model's own engine, or those of the prepared models that it is a part of or holds."""
    if engine := engine_of(model):
        return [engine]
    return list(dict.fromkeys(info.engine for param in model.parameters() if (info := param_info_of(param))))


def before_storing(engines: list[Engine], call: str) -> None:
    """Adopts the parameters that were added to the models, and raises on all ranks if they differ."""
    for engine in engines:
        engine.confirm_edits()
        adopt_new_parameters(engine)
        if engine.capabilities.uses_dtensors:
            # Listing the state dict frees what FSDP has gathered. The main rank may do that alone, so all free it now.
            with engine.editing():
                pass
    audit(engines, f"in {call}")
