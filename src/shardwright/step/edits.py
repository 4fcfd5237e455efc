"""Notices a script that edits gradients inside an accumulation window, where they are only a partial sum."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardwright._compat.subclasses import subclasses_disabled
from shardwright._compat.tensors import version_of
from shardwright.engines.base import ParamInfo
from shardwright.log import warn
from shardwright.nested import local_tensor
from shardwright.step import norms


class EditDetector:
    """Compares the gradients at the end of one backward pass with those at the start of the next."""

    def __init__(self) -> None:
        self.warned = False
        self.forget()

    def forget(self) -> None:
        self.versions: list[tuple[int, int] | None] | None = None
        self.norm: torch.Tensor | None = None

    def remember(self, infos: list[ParamInfo], by_value: bool) -> None:
        """An edit through `.data` shows only `by_value`, which waits for the device."""
        if not self.warned:
            self.versions, self.norm = _versions(infos), _norm(infos) if by_value else None

    @contextmanager
    def excusing(self, infos: list[ParamInfo]) -> Iterator[None]:
        """Surrounds a change to the gradients that is the engine's, and not the script's."""
        was_watching, by_value = self.versions is not None, self.norm is not None
        self.check(infos)
        yield
        if was_watching:
            self.remember(infos, by_value)

    def check(self, infos: list[ParamInfo]) -> None:
        versions, norm = self.versions, self.norm
        self.forget()
        if versions is None:
            return
        if versions != _versions(infos) or (norm is not None and not _same(norm, _norm(infos))):
            self.warned = True
            warn(
                "gradients were clipped, edited or cleared inside an accumulation window, where they are only a "
                "partial sum. Do that under `if opt.will_step:`, or use max_grad_norm= and opt.zero_grad()."
            )


def _versions(infos: list[ParamInfo]) -> list[tuple[int, int] | None]:
    with subclasses_disabled():  # through which each access to a sharded tensor would go
        gradients = (info.tensor.grad for info in infos)
        return [None if gradient is None else (id(gradient), version_of(gradient)) for gradient in gradients]


def _norm(infos: list[ParamInfo]) -> torch.Tensor:
    gradients = [gradient for info in infos for gradient in info.engine.gradients([info])]
    return norms.local_norm([local_tensor(gradient) for gradient in gradients], torch.device("cpu"))


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)
