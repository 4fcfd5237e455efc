"""A model's weights as whole tensors."""

from typing import Any

from torch import nn

from shardwright.engines.boundary import engine_of
from shardwright.engines.whole import entries, whole_items
from shardwright.errors import ShardwrightError
from shardwright.nested import map_tensors
from shardwright.normalization.wrappers import unwrap
from shardwright.runtime.world import world_rank
from shardwright.training.audit import all_are_here, audit
from shardwright.training.changes import adopt_new_parameters, refresh_records


def state_dict(model: nn.Module) -> dict[str, Any]:
    """Whole CPU tensors under the model's own keys on the main rank, and `{}` on the others.

    With sharded weights, every rank must call it.
    """
    if not isinstance(model, nn.Module):
        raise ShardwrightError(f"state_dict() takes a model, not a {type(model).__name__}.")
    engine = engine_of(model)
    if engine is None:
        return {} if world_rank() else map_tensors(dict(unwrap(model).state_dict()), lambda t: t.to("cpu", copy=True))
    refresh_records(engine)
    if engine.traits.weights:
        engine.here.peers.meet("state_dict()", hint="The weights are sharded, so every rank must call it.")
    if engine.traits.weights or all_are_here(engine, "state_dict()"):
        adopt_new_parameters(engine)
        audit([engine], "in state_dict()")
    if not (engine.traits.weights or engine.here.is_main):
        return {}
    items = entries(engine)
    first = {id(value): key for key, value in reversed(items.items())}  # tied weights stay one tensor
    whole = dict(whole_items(engine, {key: value for key, value in items.items() if first[id(value)] == key}))
    return {key: whole[first[id(value)]] for key, value in items.items()} if engine.here.is_main else {}
