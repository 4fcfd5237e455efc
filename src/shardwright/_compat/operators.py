"""Sorts the functions that a `__torch_function__` is given by what they need of a sharded operand.

Each set holds names as `name_of` gives them. A function that is in none of them is given the full tensor.
"""

import torch
from torch.autograd.function import BackwardCFunction
from torch.optim import optimizer
from torch.utils import _foreach_utils

from shardwright._compat.probes import require

# They neither read nor write the elements.
METADATA = frozenset(
    "size numel nelement dim ndimension stride storage_offset element_size get_device is_contiguous is_complex "
    "is_floating_point is_signed is_conj is_neg is_inference is_pinned is_shared has_names result_type requires_grad_ "
    "retain_grad register_hook register_post_accumulate_grad_hook untyped_storage record_stream detach_ _is_view "
    "_use_count _has_compatible_shallow_copy_type __len__ __dir__".split()
)
# The attributes that are operators. All others are metadata.
COMPUTED_ATTRIBUTES = frozenset("data T mT H mH real imag __cuda_array_interface__".split())
GRADIENT = frozenset({"grad", "_grad"})

_PAIRED = (
    "abs absolute neg negative sign sgn square sqrt rsqrt reciprocal exp expm1 log log1p log2 log10 sin cos tanh "
    "sigmoid relu round floor ceil trunc frac add sub subtract mul multiply div divide true_divide pow lerp addcmul "
    "addcdiv clamp clip clamp_min clamp_max nan_to_num masked_fill copysign eq ne lt le gt ge logical_not logical_and "
    "logical_or logical_xor bitwise_not bitwise_and bitwise_or bitwise_xor"
).split()
# An element of the result depends on the same element of each operand, and on nothing else.
ELEMENTWISE = frozenset(
    _PAIRED
    + "clone contiguous float double half bfloat16 bool int long to maximum minimum isnan isinf isfinite zeros_like "
    "ones_like empty_like full_like __rsub__ __rdiv__ __rtruediv__ __pow__ __rpow__ __eq__ __invert__ __and__ __or__ "
    "__xor__".split()
)
ELEMENTWISE_IN_PLACE = frozenset(
    [f"{name}_" for name in _PAIRED] + "copy_ fill_ zero_ __idiv__ __ipow__ __iand__ __ior__ __ixor__".split()
)
RESHAPING_IN_PLACE = frozenset("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ as_strided_".split())
ALIASING = frozenset({"data", "detach"})

# Over all elements, they give the same when they are applied to each shard and then to those results.
REDUCTIONS = frozenset("sum norm linalg_vector_norm max min amax amin any all".split())

# They take only the shape, dtype and device of the operand at this position.
TEMPLATES = {
    **dict.fromkeys(
        "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty "
        "new_full new_tensor new".split(),
        0,
    ),
    **dict.fromkeys("to type_as view_as expand_as reshape_as".split(), 1),
}

FOREACH = "_foreach_"  # the prefix of the operators that take lists, and treat each position by itself
FOREACH_NORM = "_foreach_norm"
FUSED_STEPS = frozenset({"_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_"})
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"  # GradScaler's, with the arguments (grads, found_inf, inv_scale)


def in_custom_function() -> bool:
    """Returns whether this is the forward or the backward of a `torch.autograd.Function`."""
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        return True
    return isinstance(torch._C._current_autograd_node(), BackwardCFunction)


def allow_foreach(kind: type) -> None:
    """Lets torch's optimizers and clipping use their foreach kernels on a subclass, which they judge by exact type."""
    tables: list[list[type]] = [optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types]  # type: ignore[list-item]
    for table in tables:
        if kind not in table:
            table.append(kind)


def check() -> None:
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(_ctx: object, tensor: torch.Tensor) -> torch.Tensor:
            seen.append(in_custom_function())
            return tensor.clone()

        @staticmethod
        def backward(_ctx: object, *gradients: torch.Tensor) -> torch.Tensor:
            seen.append(in_custom_function())
            return gradients[0]

    Probe.apply(torch.ones((), device="cpu", requires_grad=True)).backward()
    with torch.no_grad():
        require(seen == [True, True] and not in_custom_function(), "a custom Function can be told from no_grad")
    require(all(hasattr(torch, name) for name in (FOREACH_NORM, UNSCALE, *FUSED_STEPS)), "these kernels exist")
    allow_foreach(torch.Tensor)
