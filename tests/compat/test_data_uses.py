"""Canaries for watching `.data`."""

import torch
from torch import nn

from shardwright._compat import data_uses


def test_the_check_passes():
    data_uses.check()


def test_computing_is_no_use_and_torch_is_left_as_it_was():
    layer = nn.Linear(2, 2)
    with data_uses.noting_data_uses() as outer, data_uses.noting_data_uses() as inner:
        layer(torch.ones(2)).sum().backward()
        layer.bias.data.zero_()
    assert outer == inner == {id(layer.bias)} and "data" not in vars(nn.Parameter)
