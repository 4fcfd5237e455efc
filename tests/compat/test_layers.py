"""torch's layers keep their state where we look for it."""

import torch
from torch import nn

from shardwright._compat import layers, modules


def test_a_recurrent_layer_refers_to_its_parameters_only_in_the_derived_attributes():
    layer = nn.LSTM(2, 2)
    holding = {name for name, value in vars(layer).items() if isinstance(value, list) and torch.is_tensor(value[0])}
    assert holding and holding <= layers.DERIVED_ATTRIBUTES
    for name, param in layer.named_parameters():
        modules.put_tensor(layer, name, nn.Parameter(torch.zeros_like(param)))
    layers.refresh_flat_weights(layer)
    assert not layer(torch.ones(1, 2))[0].any()


def test_a_batch_norm_of_any_dimension_is_torchs():
    x = torch.arange(24.0).view(2, 3, 2, 2)
    torch.testing.assert_close(layers.AnyDimBatchNorm(3)(x), nn.BatchNorm2d(3)(x))
    assert issubclass(nn.InstanceNorm1d, layers.RunningNorm) and not issubclass(nn.InstanceNorm1d, layers.BatchNorm)


def test_the_compiler_prefixes_keys_with_its_child():
    compiled = torch.compile(nn.Linear(1, 1, bias=False), backend="eager")
    assert list(compiled.state_dict()) == [f"{layers.COMPILED_CHILD}.weight"]


def test_the_initializers_fill_an_attention_layer():
    layer = nn.MultiheadAttention(4, 1)
    nn.init.zeros_(layer.in_proj_weight)
    for name in layers.INITIALIZERS:
        getattr(layer, name, list)()
    assert layer.in_proj_weight.all()
