"""Canaries: how torch calls, moves and casts a module."""

import pytest
import torch
from torch import nn

from shardwright._compat import module_calls
from shardwright._compat.modules import parameter_table, replace_parameter_table


def test_the_check_passes_and_notices_a_call_that_takes_another_way(monkeypatch):
    module_calls.check()
    monkeypatch.setattr(nn.Module, "__call__", nn.Module._call_impl)
    with pytest.raises(AssertionError, match="calling a module goes through"):
        module_calls.check()


def test_a_call_is_seen_from_hooks_and_the_forward_but_not_from_outside():
    module, seen = nn.Identity(), []
    module.register_forward_pre_hook(lambda *_: seen.append(module_calls.in_module_call()))
    module(1)
    assert seen == [True] and not module_calls.in_module_call()


def test_every_move_and_cast_goes_through_apply():
    module, seen = nn.Linear(1, 1), []
    vars(module)[module_calls.APPLY] = lambda change, **_: seen.append(change)
    module.cpu(), module.float(), module.bfloat16(), module.to("meta"), module.to_empty(device="cpu")
    assert len(seen) == 5 and module.weight.dtype == torch.float32


def test_only_an_attribute_indexes_the_table_of_parameters():
    class Table(dict):
        def __getitem__(self, name):
            return "read"

    module = nn.Linear(1, 1)
    before = list(module.parameters())
    replace_parameter_table(module, Table(parameter_table(module)))
    assert module.weight == "read"
    assert list(map(id, module.parameters())) == list(map(id, before))
    assert module.state_dict(keep_vars=True)["weight"] is before[0]
