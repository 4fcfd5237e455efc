"""Hands back what a block adds to a list or a dict among its arguments, of which FSDP's own hook gives it a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright.transforms.containers import Container, arguments_of, containers_in


@contextmanager
def keeping_additions(block: nn.Module) -> Iterator[None]:
    """Puts hooks on both sides of the forward pre-hook that is prepended to the block inside it."""
    call = _Call()
    block.register_forward_pre_hook(call.note_given, prepend=True, with_kwargs=True)
    block.register_forward_hook(call.hand_back)
    yield
    block.register_forward_pre_hook(call.note_came, prepend=True, with_kwargs=True)


class _Call:
    def __init__(self) -> None:
        self.came: dict[int | str, Any] = {}
        self.copied: list[Container] = []

    @torch.compiler.disable
    def note_came(self, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.came = {key: each for key, each in arguments_of(args, kwargs).items() if isinstance(each, (list, dict))}

    @torch.compiler.disable
    def note_given(self, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        containers = containers_in(self.came, arguments_of(args, kwargs)).values() if self.came else ()
        self.came, self.copied = {}, [each for each in containers if each.given is not each.original]

    @torch.compiler.disable
    def hand_back(self, *_: Any) -> None:
        copied, self.copied = self.copied, []
        for container in copied:
            if container.has_changed():
                container.hand_back(container.given)
