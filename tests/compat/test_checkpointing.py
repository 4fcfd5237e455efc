"""Canaries for where `torch.utils.checkpoint` keeps its function."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from shardwright._compat import checkpointing


def test_the_check_passes():
    checkpointing.check()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_later_backward_pass_recomputes_with_the_wrapped_function(reentrant):
    calls = []

    def wrap(function):
        return lambda tensor: calls.append(function) or function(tensor)

    with checkpointing.recomputation_wrapped(wrap):
        output = checkpoint(torch.sin, torch.ones((), requires_grad=True), use_reentrant=reentrant)
    calls.clear()
    output.backward()
    assert calls == [torch.sin]
