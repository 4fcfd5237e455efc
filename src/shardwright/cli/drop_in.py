"""`--drop-in`: puts our classes in the place of the stock ones, as the script imports their libraries."""

import importlib
import sys
from types import ModuleType

from shardwright.cli.imports import after_import

_ACCELERATOR = "shardwright.integrations.accelerate"


def install() -> None:
    # Two steps, since the script may import ours first, which is then unfinished when it imports accelerate.
    after_import("accelerate", lambda _: importlib.import_module(_ACCELERATOR))
    after_import(_ACCELERATOR, _replace_accelerator)


def _replace_accelerator(ours: ModuleType) -> None:
    for name in ("accelerate", "accelerate.accelerator"):
        vars(sys.modules[name])["Accelerator"] = ours.Accelerator
