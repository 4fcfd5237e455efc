"""Reads the sizes of context and tensor parallelism alone, for `world().data_rank` before `prepare`."""

import os
from typing import Any

from shardwright.options.accelerate import from_environment
from shardwright.options.config import read_config
from shardwright.options.schema import checked
from shardwright.options.sources import PREFIX

LAYOUT_OPTIONS = ("context_parallel", "tensor_parallel")


def configured_sizes() -> tuple[int, int]:
    """Returns both sizes, from the sources of `resolve` in its order. Unlike `resolve`, it warns of nothing."""
    merged: dict[str, Any] = from_environment(os.environ)
    if config := os.environ.get(f"{PREFIX}CONFIG", "").strip():
        merged |= read_config(config).options
    for name in LAYOUT_OPTIONS:
        if text := os.environ.get(PREFIX + name.upper(), "").strip():
            merged[name] = checked(name, text)
    context, tensor = (merged.get(name, 1) for name in LAYOUT_OPTIONS)
    return context, tensor
