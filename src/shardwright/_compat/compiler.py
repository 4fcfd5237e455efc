"""Tells whether `torch.compile` may be at work, without the second that importing the compiler takes."""

import importlib.util
import sys

from shardwright._compat.probes import require

_COMPILER = "torch._dynamo"


def compiler_is_imported() -> bool:
    """False means that no compiled code can be running."""
    return _COMPILER in sys.modules


def check() -> None:
    require(compiler_is_imported() or importlib.util.find_spec(_COMPILER), f"the compiler is {_COMPILER}")
