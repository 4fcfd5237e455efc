"""How a transformers block finds its attention function, and where its model collects outputs from inside it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardwright._compat.probes import require, require_attributes

SDPA = torch._C._nn.scaled_dot_product_attention  # as a function mode sees it, even if its public name is patched
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextmanager
def attention_functions_wrapped(wrap: Wrap) -> Iterator[None]:
    """Inside the block, each lookup of an attention function gives `wrap(function)`, perhaps more than once over.

    A config's name for the function also chooses the kind of mask, and other models may share it, so that stays.
    """
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        yield
        return
    table = modeling.AttentionInterface
    get_interface, get_item = table.get_interface, table.__getitem__
    table.get_interface = lambda *args, **kwargs: wrap(get_interface(*args, **kwargs))
    table.__getitem__ = lambda self, name: wrap(get_item(self, name))
    try:
        yield
    finally:
        table.get_interface = get_interface
        del table.__getitem__


def collected_outputs() -> dict[str, list[Any]]:
    """Returns the lists that the running model's hooks fill, by the name of the output."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collected = capturing._active_collector.get() if capturing else None
    return {name: values for name, values in (collected or {}).items() if isinstance(values, list)}


def is_cache(value: object) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def check() -> None:
    if modeling := sys.modules.get("transformers.modeling_utils"):
        require("__getitem__" not in vars(modeling.AttentionInterface), "the table of functions inherits its lookup")
        with attention_functions_wrapped(lambda _: check):
            found = modeling.ALL_ATTENTION_FUNCTIONS.get_interface("eager", print)
        require(found is check, "a block looks its attention function up when it runs")
    if capturing := sys.modules.get("transformers.utils.output_capturing"):
        require_attributes(capturing._active_collector, "get")
