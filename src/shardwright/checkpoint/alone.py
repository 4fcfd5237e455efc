"""Inside `unsharded`, a rank has all the weights, and may store a model without the others."""

from collections import Counter

from torch import nn

from shardwright.distributed.control import ControlChannel
from shardwright.distributed.rendezvous import Rendezvous
from shardwright.distributed.world import current_world
from shardwright.engines.whole.block import open_blocks
from shardwright.engines.whole.suspension import infos_in
from shardwright.errors import ShardwrightError

_GRACE = 1.0  # seconds to wait for the other ranks to make the same call
_calls: Counter[tuple[int, str]] = Counter()  # by the number of the latest barrier, and the call


def is_whole(model: object) -> bool:
    """Whether this rank is inside `unsharded`, and none of the model's parameters is a shard."""
    if not open_blocks or not isinstance(model, nn.Module):
        return False
    return not any(info.spec.is_sharded for info in infos_in(model))


def ranks_that_store(model: object, call: str) -> ControlChannel:
    """Returns the channel of the ranks that make the call together, of which the first writes."""
    control = current_world().control
    if control.size == 1 or not is_whole(model):
        return control
    _calls[control.barriers, call] += 1
    together = Rendezvous(control, f"{call} {_calls[control.barriers, call]}").all_arrive(_GRACE)
    return control if together else ControlChannel()


def refuse_inside_unsharded(call: str) -> None:
    """A checkpoint pairs the engine's own weights with its optimizer state, so it cannot take whole copies."""
    if any(block.suspension for block in open_blocks):
        raise ShardwrightError(
            f"{call} cannot be used inside sw.unsharded(), where the model has copies of its weights.",
            "Move the call out of the block. To write the weights alone, use sw.export().",
        )
