"""`example=`, with what its caller knows of the loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Example:
    batch: Any
    accumulate: int | None = None  # micro-batches in a step, if the caller counts them and not the option
    untraced: str = ""  # a sentence on what the loop allocates beside the model's forward; then no room is spent
    smaller_batch: str = "micro-batches of {size} (accumulate={accumulate})"  # as the user would ask for them

    @property
    def call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return as_call(self.batch)


def as_call(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments and keywords: a dict is keywords, and a tuple is arguments."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,), {}
