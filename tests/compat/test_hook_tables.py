"""Canaries for a module's tables of hooks."""

import torch
from torch import nn

from shardwright._compat import hook_tables


def test_the_check_passes():
    hook_tables.check()


def test_a_hook_runs_only_while_it_is_in_its_table():
    module = nn.Identity()
    handle = module.register_forward_hook(lambda _module, _args, output: output + 1)
    (table,) = (table for table in hook_tables.hook_tables(module) if table)
    hook = table.pop(handle.id)
    assert module(torch.zeros(())) == 0
    table[handle.id] = hook
    assert module(torch.zeros(())) == 1
