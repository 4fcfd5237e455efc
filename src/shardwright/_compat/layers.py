"""What torch's layers, and the wrappers around them, keep to themselves."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from shardwright._compat.probes import require, require_attributes

BatchNorm = _BatchNorm  # the base of batch norm in every dimension
RunningNorm = _NormBase  # and that of instance norm too

COMPILED_CHILD = "_orig_mod"  # under which `torch.compile` holds a module, and which it puts into every key
COMPILED_CALL = "_compiled_call_impl"  # what `module.compile()` sets
# Second references that torch keeps up to date: an RNN's to its parameters, and `module.compile()`'s to its call.
DERIVED_ATTRIBUTES = frozenset({"_flat_weights", "_flat_weight_refs", COMPILED_CALL})
INITIALIZERS = ("reset_parameters", "_reset_parameters")  # attention layers have the second


class AnyDimBatchNorm(_BatchNorm):
    """A base for a batch norm that takes inputs of two dimensions or more."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        nn.SyncBatchNorm._check_input_dim(self, input)  # type: ignore[arg-type]


def refresh_flat_weights(layer: nn.RNNBase) -> None:
    """Has a recurrent layer take up parameters that were replaced in its table."""
    layer._init_flat_weights()


def is_flat_shard(tensor: torch.Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed's `zero.Init` has taken the parameter over."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "ds_id")


def is_deepspeed_counter(attribute: str) -> bool:
    """Whether ZeRO-3's hooks keep a count under this name on a module, for its backward pass."""
    return attribute.startswith(("ds_", "applied_pre_backward"))


def check() -> None:
    with torch.device("meta"):
        layer, norm = nn.RNN(1, 1), AnyDimBatchNorm(1)
        new = nn.Parameter(torch.empty(1, 1))
    layer._parameters["weight_ih_l0"] = new
    refresh_flat_weights(layer)
    require(layer._flat_weights[0] is new, "a recurrent layer rebuilds its list of parameters")
    require(isinstance(norm, RunningNorm) and issubclass(nn.BatchNorm2d, BatchNorm), "batch norms share these bases")
    require_attributes(layer, *DERIVED_ATTRIBUTES)
    require_attributes(nn.MultiheadAttention, INITIALIZERS[1])
