"""Canary for `_compat/compiler.py`."""

import torch
from torch.utils.checkpoint import checkpoint

from shardwright._compat.compiler import compiler_is_imported, side_effects_once


def test_compiling_imports_the_module_that_we_look_for():
    torch.compile(lambda tensor: tensor + 1, backend="eager")
    assert compiler_is_imported()


def test_a_checkpointed_function_that_writes_to_a_list_is_compiled_whole():
    seen = []

    def block(tensor):
        seen.append(1)
        return tensor.sin()

    compiled = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend="aot_eager", fullgraph=True)
    with side_effects_once():
        compiled(torch.ones((), requires_grad=True)).backward()
    assert seen == [1]
