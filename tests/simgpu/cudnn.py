"""Recurrent layers: what cuDNN does to their weights, and the two cells for which the CPU has no kernel."""

import torch
from torch import nn

_library = torch.library.Library("aten", "IMPL")


def flatten_parameters(rnn):
    """Moves the weights into one new buffer, behind autograd's back. The parameter objects stay."""
    weights = rnn._flat_weights
    if len(weights) != len(rnn._flat_weights_names) or not all(isinstance(each, torch.Tensor) for each in weights):
        return
    if {(each.device.type, each.dtype) for each in weights} != {("sim", weights[0].dtype)}:
        return
    if not torch.backends.cudnn.enabled or len({each.data_ptr() for each in weights}) < len(weights):
        return
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        buffer = torch.cat([each.reshape(-1) for each in weights])
        for weight, part in zip(weights, buffer.split([each.numel() for each in weights]), strict=True):
            weight.set_(part.view(weight.shape))


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    new, old = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (hidden - candidate), reset


def install():
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # their last results stand in for a workspace
        _library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", gru_cell, key)
    nn.RNNBase.flatten_parameters = flatten_parameters
