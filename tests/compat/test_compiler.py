"""Canary for `_compat/compiler.py`."""

import torch

from shardwright._compat.compiler import compiler_is_imported


def test_compiling_imports_the_module_that_we_look_for():
    torch.compile(lambda tensor: tensor + 1, backend="eager")
    assert compiler_is_imported()
