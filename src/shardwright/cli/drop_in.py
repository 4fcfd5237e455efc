"""`--drop-in`: puts our classes in the place of the stock ones, as the script imports their libraries."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

from shardwright.cli.patches import around
from shardwright.imports import after_import

_ACCELERATOR = "shardwright.integrations.accelerate"
_TRAINER = "shardwright.integrations.transformers"


def install() -> None:
    # Two steps each, since the script may import ours first, which is then unfinished when it imports the library.
    after_import("accelerate", lambda _: importlib.import_module(_ACCELERATOR))
    after_import(_ACCELERATOR, _replace_accelerator)
    after_import("transformers.trainer", lambda _: importlib.import_module(_TRAINER))
    after_import(_TRAINER, lambda ours: ours.drop_in())
    after_import("transformers.training_args", _expect_trainer)


def _replace_accelerator(ours: ModuleType) -> None:
    for name in ("accelerate", "accelerate.accelerator"):
        vars(sys.modules[name])["Accelerator"] = ours.Accelerator


def _expect_trainer(training_args: ModuleType) -> None:
    """`TrainingArguments` choose the device, and a script may build them before it imports any Trainer."""

    def finish(inner: Callable[[object], None], arguments: object) -> None:
        importlib.import_module(_TRAINER)
        inner(arguments)

    around(training_args.TrainingArguments, "__post_init__", finish)
