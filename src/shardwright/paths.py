"""Names of things inside a model.

A *path* is what a user types to reach one: `vision_tower[0].proj`. Its *FQN* (fully qualified name) is the
state dict's spelling, with dots alone: `vision_tower.0.proj`. Patterns may use either.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from shardwright.errors import ShardwrightError, suggest

_BRACKETS = re.compile(r"""\[['"]?(.*?)['"]?\]""")


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name and not name.startswith("[") else prefix + name


def fqn_of(path: str) -> str:
    return _BRACKETS.sub(r".\1", path).lstrip(".") if "[" in path else path


def display_path(path: str) -> str:
    """Returns the path as messages show it, below `model`."""
    return join("model", path)


def ancestors(fqn: str) -> list[str]:
    """Returns the FQN and those of the modules above it, nearest first, ending with the root's empty one."""
    fqns = [fqn]
    while fqn:
        fqn = fqn.rpartition(".")[0]
        fqns.append(fqn)
    return fqns


def matcher(pattern: str) -> Callable[[str], Any]:
    """Returns a test for the FQNs that a pattern names, with or without the `model.` that our messages put first."""
    return re.compile("|".join(_regexes(pattern))).fullmatch


def select(pattern: str, fqns: Collection[str]) -> set[str]:
    """Returns the FQNs that a pattern names. Its `model.` is taken for the root only if the model has no such child."""
    for regex in _regexes(pattern):
        if matched := set(filter(re.compile(regex).fullmatch, fqns)):
            return matched
    return set()


def _regexes(pattern: str) -> list[str]:
    fqn = fqn_of(pattern)
    return [".*".join(map(re.escape, spelling.split("*"))) for spelling in (fqn, fqn.removeprefix("model."))]


def no_match(option: str, pattern: str, fqns: Collection[str], what: str = "nothing") -> ShardwrightError:
    names = sorted(filter(None, fqns), key=len)
    return ShardwrightError(
        f"{option}: {pattern!r} matches {what} in the model.", suggest(pattern, names) if names else "Remove it."
    )
