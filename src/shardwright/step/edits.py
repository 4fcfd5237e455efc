"""Notices a script that edits gradients inside an accumulation window, where they are only a partial sum."""

import torch

from shardwright.engines.weights import Weight
from shardwright.log import warn
from shardwright.nested import local
from shardwright.step import norms


class EditDetector:
    """Compares the gradients at the end of one backward pass with those at the start of the next."""

    def __init__(self) -> None:
        self.warned = False
        self.forget()

    def forget(self) -> None:
        self.versions: list[tuple[int, int] | None] | None = None
        self.norm: torch.Tensor | None = None

    def remember(self, weights: list[Weight], by_value: bool) -> None:
        """An edit through `.data` shows only `by_value`, which waits for the device."""
        if not self.warned:
            self.versions, self.norm = _versions(weights), _norm(weights) if by_value else None

    def check(self, weights: list[Weight]) -> None:
        versions, norm = self.versions, self.norm
        self.forget()
        if versions is None:
            return
        if versions != _versions(weights) or (norm is not None and not _same(norm, _norm(weights))):
            self.warned = True
            warn(
                "gradients were clipped, edited or cleared inside an accumulation window, where they are only a "
                "partial sum. Do that under `if opt.will_step:`, or use max_grad_norm= and opt.zero_grad()."
            )


def _versions(weights: list[Weight]) -> list[tuple[int, int] | None]:
    gradients = (weight.param.grad for weight in weights)
    return [None if gradient is None else (id(gradient), gradient._version) for gradient in gradients]


def _norm(weights: list[Weight]) -> torch.Tensor:
    gradients = [gradient for weight in weights for gradient in weight.engine.gradients([weight])]
    return norms.local_norm([local(gradient) for gradient in gradients], torch.device("cpu"))


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True)
