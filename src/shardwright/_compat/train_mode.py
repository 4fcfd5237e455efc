"""The layers that make a training step depend on more than its samples, for `shardwright check`."""

import functools
import inspect
from typing import Any

from torch import nn
from torch.nn import functional

from shardwright._compat.layers import BatchNorm
from shardwright._compat.probes import require, require_attributes

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and module.training


def turn_off_dropout() -> None:
    """Turns off dropout layers, and the dropout in attention and in new recurrent layers, until the process ends."""
    attend: Any = functional.scaled_dot_product_attention
    init_recurrent = nn.RNNBase.__init__

    @functools.wraps(attend)
    def attend_without(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        return attend(*args, **kwargs | {"dropout_p": 0.0})

    @functools.wraps(init_recurrent)
    def init_without(module: nn.RNNBase, *args: Any, **kwargs: Any) -> None:
        init_recurrent(module, *args, **kwargs)
        module.dropout = 0.0

    for name in _DROPOUTS:
        setattr(functional, name, lambda input, *_, **__: input)
    functional.scaled_dot_product_attention = attend_without
    nn.RNNBase.__init__ = init_without  # type: ignore[method-assign,assignment]


def check() -> None:
    require_attributes(functional, *_DROPOUTS, "scaled_dot_product_attention")
    looked_up = inspect.getclosurevars(nn.Dropout.forward).globals.values()
    require(functional in looked_up, "a dropout layer looks its function up in torch.nn.functional")
