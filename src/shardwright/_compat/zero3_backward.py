"""Has a module gathered for its backward under DeepSpeed's ZeRO 3, where DeepSpeed's own hooks fall short."""

from importlib import import_module

from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright._compat.deepspeed import import_for_checks, require_names
from shardwright._compat.zero3 import Gatherer

_PACKAGE = "deepspeed.runtime.zero"
_IN_BACKWARD = "_PartitionedParameterCoordinator__active_backward_submodules"


def begin_backward_of(gatherer: Gatherer, module: nn.Module) -> None:
    """Does what DeepSpeed does when a gradient reaches the module's output, unless one has."""
    offload = gatherer._offload
    if module.ds_id not in getattr(offload.get_param_coordinator(), _IN_BACKWARD):
        offload.pre_sub_module_backward_function(module)


def is_leaf(module: nn.Module) -> bool:
    """Whether DeepSpeed gathers and reduces all parameters below the module together, as for the experts it knows."""
    return bool(import_module("deepspeed.utils").z3_leaf_module(module))


def keep_through_recomputation(gatherer: Gatherer) -> None:
    """Stops the recomputed forward of a module from releasing the parameters that its running backward has gathered.

    A recomputation runs on to the last tensor that its block has saved, which the loss need not depend on.
    """
    offload = gatherer._offload
    release = offload.post_sub_module_forward_function

    def release_unless_in_backward(module: nn.Module) -> None:
        if not (in_backward() and module.ds_id in getattr(offload.get_param_coordinator(), _IN_BACKWARD)):
            release(module)

    offload.post_sub_module_forward_function = release_unless_in_backward


def check() -> None:
    import_for_checks()
    coordinator = import_module(f"{_PACKAGE}.partitioned_param_coordinator").PartitionedParameterCoordinator
    offload = import_module(f"{_PACKAGE}.parameter_offload").DeepSpeedZeRoOffload
    require_names(offload.pre_sub_module_backward_function, "fetch_sub_module")
    require_names(offload.post_sub_module_forward_function, "release_sub_module")
    require_names(coordinator.release_backward_leftovers, _IN_BACKWARD)
