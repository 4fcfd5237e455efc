"""Recurrent layers, whose weights cuDNN wants side by side in one buffer."""

import warnings

from torch import nn


def arrange_recurrent(model: nn.Module, may_move: bool) -> None:
    """Flattens each layer's weights as `.to(device)` would, or sees to it that nothing ever does.

    On CUDA `flatten_parameters()` moves the weights to a new buffer. An engine that gathers or steps them in a buffer
    of its own would go on updating the old one. Models call it, and so does the layer when FSDP swaps its weights.
    """
    for layer in model.modules():
        if not isinstance(layer, nn.RNNBase):
            continue
        if may_move:
            layer.flatten_parameters()
        else:
            vars(layer)["flatten_parameters"] = _leave_in_place
            # cuDNN then copies the weights at each call, and advises the call that we have just turned off.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def _leave_in_place() -> None:
    """A function of this module, so that the layer can still be pickled."""
