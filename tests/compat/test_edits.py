"""Canaries: every way to edit a tensor in place is seen, and no read is."""

import copy
import pickle

import pytest
import torch
from torch import nn

from shardwright._compat import edits

EDITS = [
    lambda tensor: tensor.data.mul_(2),
    lambda tensor: tensor.data[0].fill_(2),
    lambda tensor: tensor.detach().add_(1),
    lambda tensor: nn.init.constant_(tensor, 2),
    lambda tensor: setattr(tensor, "data", torch.full((2, 2), 2.0)),
]


def test_the_check_passes():
    assert edits.check() is None


@pytest.mark.parametrize("make", [torch.clone, nn.Parameter])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_edits_are_seen_and_reads_are_not(make, mode):
    for edit in EDITS:
        tensor = make(torch.ones(2, 2))
        kind, watch = type(tensor), edits.EditWatch(tensor)
        for same in (copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor)), tensor.data @ torch.eye(2)):
            assert torch.equal(same, tensor)
        assert type(tensor + 1) is torch.Tensor and not watch.take_edit()
        with mode():
            edit(tensor)
        assert watch.take_edit() and not watch.take_edit() and tensor[0, 0] == 2
        watch.end()
        assert type(tensor) is kind
