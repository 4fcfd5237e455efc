"""Checks what shardwright relies on when torch or accelerate is newer than any that it was tested with.

Each module in `_compat` has a `check()` of the private names that it uses. `doctor` imports this file where torch may
be broken, so torch is imported only to run those.
"""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from functools import cache

from packaging.version import InvalidVersion, Version

from shardwright import _compat
from shardwright.log import warn

NEWEST_TESTED = {"torch": "2.14.1", "accelerate": "1.16.0"}

_reported: set[str] = set()  # the libraries that a warning has named, and the modules that have been checked


def warn_if_untested(is_main: bool) -> None:
    """On the main rank, checks the `_compat` modules that are imported, and warns, if an imported library is newer.

    A later call checks the modules that another engine has imported since. It warns again only if one of them fails.
    """
    imported = {name: str(module.__version__) for name in NEWEST_TESTED if (module := sys.modules.get(name))}
    newer = untested(imported)
    if not newer or not is_main:
        return
    modules = [name for name in compat_modules() if name in sys.modules and name not in _reported]
    failures = run_checks(modules)
    is_news = bool(failures) or not _reported.issuperset(newer)
    _reported.update(newer, modules)
    if is_news:
        warn(describe(newer, failures))


def untested(versions: Mapping[str, str | None]) -> dict[str, str]:
    """Returns those of the libraries' versions that are newer than the newest tested one."""
    return {name: found for name, found in versions.items() if found and _is_newer(found, NEWEST_TESTED[name])}


@cache
def _is_newer(found: str, tested: str) -> bool:
    """Compares release numbers alone: `2.14.1+cu130` is 2.14.1, and the nightly `2.15.0.dev1` is 2.15.0."""
    try:
        return Version(Version(found).base_version) > Version(tested)
    except InvalidVersion:  # no version that was tested is written so
        return True


def compat_modules() -> list[str]:
    """Returns the full name of each module in `_compat`, and imports none."""
    return [module.name for module in pkgutil.iter_modules(_compat.__path__, f"{_compat.__name__}.")]


def check_all_installed() -> list[str]:
    """Checks every `_compat` module whose library is installed, and returns what failed."""
    return run_checks(compat_modules())


def run_checks(modules: Iterable[str]) -> list[str]:
    """Runs each module's `check()`, and returns a sentence for each that failed."""
    import torch

    failures = []
    for name in modules:
        try:
            module = importlib.import_module(name)
            if hasattr(module, "check"):  # tools such as `probes` have none
                with torch.inference_mode(False), torch.enable_grad():  # whatever the script has around `prepare`
                    module.check()
        except Exception as error:
            if not _lacks_package(error):
                failures.append(f"{name}: {type(error).__name__}: {error}")
    return failures


def _lacks_package(error: Exception) -> bool:
    """Whether an optional library is not installed, as opposed to one of its modules having moved."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return False
    return importlib.util.find_spec(error.name.partition(".")[0]) is None


def describe(newer: Mapping[str, str], failures: list[str]) -> str:
    """Returns the text of the warning, which `doctor` shows too."""
    facts = " and ".join(
        f"{name} {found} is newer than the newest tested, {NEWEST_TESTED[name]}" for name, found in newer.items()
    )
    pins = " ".join(f"'{name}<={NEWEST_TESTED[name]}'" for name in newer)
    if not failures:
        return (
            f"{facts}. The checks of what shardwright relies on passed. To be sure of a script's results, run "
            f"`shardwright check` on it, or: pip install {pins}"
        )
    return "\n  ".join(
        [
            f"{facts}. What shardwright relies on has changed, so training may fail or give wrong results:",
            *failures,
            f"Upgrade shardwright, or: pip install {pins}",
        ]
    )
