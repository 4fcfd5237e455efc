"""What each engine adds to a traced step. These import no engine's library, so a plan can weigh them all."""

from shardwright.engines.footprints import fsdp, replicated, zero3
from shardwright.engines.footprints.base import Footprint, Setting
from shardwright.planning.capabilities import Capabilities

_BY_LABEL: dict[str, type[Footprint]] = {
    "single": Footprint,
    "ddp": replicated.Ddp,
    "fsdp": fsdp.Fsdp,
    "fairscale stage 1": replicated.ShardedState,
    "fairscale stage 2": replicated.ShardedGradients,
    "deepspeed stage 1": replicated.Zero1,
    "deepspeed stage 2": replicated.Zero2,
    "deepspeed stage 3": zero3.Zero3,
}


def footprint_of(capabilities: Capabilities, setting: Setting) -> Footprint:
    return _BY_LABEL[capabilities.label](setting)
