"""Undoes `deepspeed.zero.Init`, under which transformers builds every model once it has seen a ZeRO-3 config.

`zero.Init` keeps each parameter object. It empties the data, and adds attributes and methods that reach the shards.
"""

from typing import TypeVar

from torch import nn

from shardwright._compat.probes import names_used_by, require

Model = TypeVar("Model", bound=nn.Module)


def make_whole(model: Model) -> Model:
    """Gives each such parameter its whole value, on the host, and makes it an ordinary one. Every rank calls it."""
    for param in model.parameters():
        if hasattr(param, "ds_id"):
            from deepspeed.runtime.zero import GatheredParameters

            with GatheredParameters([param]):
                whole = param.data.to("cpu", copy=True)
            vars(param).clear()
            param.data = whole
            _restore_linear()
    return model


def _restore_linear() -> None:
    """`zero.Init` leaves a custom autograd function in the place of `F.linear`, for the whole process."""
    from deepspeed.runtime.zero import Init
    from deepspeed.runtime.zero.linear import zero3_linear_wrap

    if nn.functional.linear is zero3_linear_wrap:
        nn.functional.linear = Init.linear_bk


def check() -> None:
    from deepspeed.runtime.zero import Init

    names = names_used_by(Init._convert_to_deepspeed_param)
    require({"ds_id", "ds_tensor"} <= set(names), "zero.Init marks its parameters with ds_id")
