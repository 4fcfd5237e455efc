"""Keeps a vendor's plugin that is installed without its hardware from breaking accelerate and transformers."""

import importlib
import importlib.util
import sys

from shardwright.imports import after_import


def hide_broken_plugin() -> None:
    """Hides Habana's package if it does not import, since accelerate imports it whenever it looks for a device."""
    if "habana_frameworks.torch" not in sys.modules and importlib.util.find_spec("habana_frameworks"):
        try:
            importlib.import_module("habana_frameworks.torch")
        except Exception:
            sys.modules["habana_frameworks"] = None  # type: ignore[assignment]


def guard_accelerate() -> None:
    """Does that once accelerate is imported. `TrainingArguments` look for a device before any call of ours."""
    if importlib.util.find_spec("habana_frameworks"):
        after_import("accelerate", lambda _: hide_broken_plugin())
