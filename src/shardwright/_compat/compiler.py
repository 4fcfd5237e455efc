"""Tells whether `torch.compile` may be at work, without the second that importing the compiler takes."""

import importlib.util
import sys
from contextlib import AbstractContextManager
from typing import Any

from shardwright._compat.probes import require

_COMPILER = "torch._dynamo"


def compiler_is_imported() -> bool:
    """False means that no compiled code can be running."""
    return _COMPILER in sys.modules


def side_effects_once() -> AbstractContextManager[Any]:
    """Lets the compiler take a checkpointed function that writes to Python objects, which it will not replay."""
    return importlib.import_module(_COMPILER).config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def check() -> None:
    require(compiler_is_imported() or importlib.util.find_spec(_COMPILER), f"the compiler is {_COMPILER}")
