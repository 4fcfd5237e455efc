"""Forward hooks on the layers inside a split block, which get the rank's own tokens.

One that only looks needs no other rank. One that changes a tensor is right if it treats each token by itself, which the
proof has shown only of the hooks that were there at `prepare`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.modules import FORWARD_HOOK_TABLES
from shardwright._compat.tensors import version_of
from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in

_PLUMBING = ("shardwright", "torch", "transformers")  # whose hooks are part of a layer


class LateHooks:
    """Refuses the changes of hooks that are registered after this is made."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.proved = {key for table in self._tables() for key in table}

    def _tables(self) -> list[dict[int, Callable[..., Any]]]:
        layers = (layer for layer in self.block.modules() if layer is not self.block)
        return [vars(layer)[name] for layer in layers for name in FORWARD_HOOK_TABLES]

    @contextmanager
    def watched(self) -> Iterator[None]:
        late = [
            (table, key, hook)
            for table in self._tables()
            for key, hook in table.items()
            if key not in self.proved and _package_of(hook) not in _PLUMBING
        ]
        for table, key, hook in late:
            table[key] = partial(_only_looking, hook)
        try:
            yield
        finally:
            for table, key, hook in late:
                if key in table:  # a hook may remove itself
                    table[key] = hook


def _package_of(hook: Any) -> str:
    while isinstance(hook, partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").partition(".")[0]


@torch.compiler.disable
def _only_looking(hook: Callable[..., Any], layer: nn.Module, *given: Any) -> Any:
    tensors = tensors_in(given)
    before = _versions(tensors)
    result = hook(layer, *given)
    is_replaced = any(each.is_floating_point() and id(each) not in map(id, tensors) for each in tensors_in(result))
    if is_replaced or _versions(tensors) != before:
        raise ShardwrightError(
            f"a hook on a {type(layer).__name__} inside a block changes a tensor, which under context_parallel has one "
            "rank's tokens. It was registered after prepare(), so it was not proved.",
            "Register it before prepare(), or on the block itself, where it gets all tokens.",
        )
    return result


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [version_of(each) for each in tensors if not each.is_inference()]
