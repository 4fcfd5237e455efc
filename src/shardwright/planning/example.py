"""`example=`, with what its caller knows of the loop."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Example:
    batch: Any
    accumulate: int | None = None  # micro-batches in a step, if the caller counts them and not the option
    untraced: str = ""  # a sentence on what the loop allocates beside the model's forward; then no room is spent
    smaller_batch: str = "micro-batches of {size} (accumulate={accumulate})"  # as the user would ask for them
