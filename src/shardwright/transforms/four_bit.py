"""Keeps bitsandbytes' 4-bit layers from casting their biases in place, behind the back of the engine."""

from typing import Any

import torch

from shardwright._compat.modules import parameter_table
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.override import Override


class _CastBias(Override):
    """Lends the layer a bias in the dtype that it computes in. It would assign that cast to the parameter's `.data`."""

    def __call__(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.module
        dtype = layer.compute_dtype or x.dtype
        if layer.bias is None or layer.bias.dtype == dtype:
            return self.__wrapped__(x, *args, **kwargs)
        vars(layer)["bias"] = layer.bias.to(dtype)
        try:
            return self.__wrapped__(x, *args, **kwargs)
        finally:
            del vars(layer)["bias"]


def keep_bias_dtypes(model: ModelPlan) -> None:
    layers = dict.fromkeys(owner for info in model.tensors if info.format.packable for owner, _ in info.owners)
    for layer in layers:
        has_bias = "compute_dtype" in vars(layer) and parameter_table(layer).get("bias") is not None
        if has_bias and not isinstance(vars(layer).get("forward"), _CastBias):
            _CastBias(layer, "forward")
