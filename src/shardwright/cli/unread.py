"""Options reach a script as variables, which only shardwright reads. This speaks up when a script never lets it."""

import functools
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.imports import after_import

_FIXES = (
    "For a script that uses accelerate's Accelerator or transformers' Trainer, add --drop-in before its name.",
    "In any other, call shardwright.prepare().",
)


def _were_read() -> bool:
    sources = sys.modules.get("shardwright.options.sources")
    return sources is not None and sources.was_resolved()


def refuse_stock_accelerator(consequence: str) -> None:
    """Stops a script as it hands a model that trains to accelerate's own class, as the stock Trainer does too."""

    def guard(accelerate: ModuleType) -> None:
        prepare = accelerate.Accelerator.prepare

        @functools.wraps(prepare)
        def guarded(accelerator: object, *objects: object, **keywords: Any) -> Any:
            if not _were_read() and any(map(_trains, objects)):
                raise ShardwrightError(
                    f"the script trains through the stock Accelerator or Trainer, so {consequence}.",
                    "Add --drop-in before the script's name.",
                )
            return prepare(accelerator, *objects, **keywords)

        accelerate.Accelerator.prepare = guarded

    after_import("accelerate", guard)


def _trains(thing: object) -> bool:
    import torch

    return isinstance(thing, torch.nn.Module) and any(param.requires_grad for param in thing.parameters())


def warn_if_unread(asked: Sequence[str]) -> None:
    """For the end of a script, since until then it may yet call `prepare`."""
    if asked and not _were_read() and os.environ["LOCAL_RANK"] == "0":
        problem = f"shardwright: {', '.join(asked)} had no effect, since the script prepared nothing with shardwright."
        print(problem, *_FIXES, sep="\n  ", file=sys.stderr)
