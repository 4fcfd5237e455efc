"""Recurrent layers, whose weights cuDNN wants side by side in one buffer."""

import warnings

from torch import nn


def hold_recurrent_weights(model: nn.Module) -> None:
    """Keeps every recurrent layer's weights where the engine puts them.

    On CUDA `flatten_parameters()` moves the weights to a new buffer. An engine that gathers or steps them in a buffer
    of its own would go on updating the old one. Models call it, and so does the layer when FSDP swaps its weights.
    """
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["flatten_parameters"] = _leave_in_place
            # cuDNN then copies the weights at each call, and advises the call that we have just turned off.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def _leave_in_place() -> None:
    """A function of this module, so that the layer can still be pickled."""
