"""A module's tables are what its attributes, its parameters and its state dict are read from."""

import torch
from torch import nn

from shardwright._compat import modules


def test_the_tables_show_what_the_public_calls_hide():
    layer = nn.Linear(1, 1, bias=False)
    layer.register_buffer("cache", None, persistent=False)
    assert modules.parameter_table(layer) == {"weight": layer.weight, "bias": None}
    assert modules.buffer_table(layer) == {"cache": None} and modules.non_persistent_names(layer) == {"cache"}


def test_a_tensor_that_is_put_there_is_the_one_that_computes():
    model = nn.Sequential()
    modules.child_table(model)["norm"] = norm = nn.BatchNorm1d(1, eps=1e-12).eval()
    modules.put_tensor(norm, "weight", nn.Parameter(torch.tensor([3.0])))
    modules.put_tensor(norm, "running_mean", torch.tensor([1.0]))
    assert model(torch.tensor([[2.0]])).item() == 3
    assert [name for name, _ in model.named_parameters()] == ["norm.weight", "norm.bias"]


def test_these_tables_are_all_that_a_state_dict_needs():
    layer, other = nn.Sequential(nn.BatchNorm1d(1)), nn.Module()
    vars(other).update({name: vars(layer)[name] for name in modules.TABLES})
    assert other.state_dict().keys() == layer.state_dict().keys()
