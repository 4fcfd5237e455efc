"""Names of things inside a model.

A *path* is what a user types to reach one: `vision_tower[0].proj`. Its *key* is the state dict's
spelling, with dots alone: `vision_tower.0.proj`. Patterns may use either.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from shardwright.errors import ShardwrightError, suggest

_BRACKETS = re.compile(r"""\[['"]?(.*?)['"]?\]""")


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name and not name.startswith("[") else prefix + name


def key_of(path: str) -> str:
    return _BRACKETS.sub(r".\1", path).lstrip(".") if "[" in path else path


def shown(path: str) -> str:
    return join("model", path)


def lineage(key: str) -> list[str]:
    """The key and those of its ancestors, nearest first, ending with the root's empty key."""
    keys = [key]
    while key:
        key = key.rpartition(".")[0]
        keys.append(key)
    return keys


def matcher(pattern: str) -> Callable[[str], Any]:
    """Tells the keys that a pattern names, with or without the `model.` that our messages put first."""
    return re.compile("|".join(_regexes(pattern))).fullmatch


def select(pattern: str, keys: Collection[str]) -> set[str]:
    """The keys that a pattern names. Its `model.` is taken for the root only if the model has no such child."""
    for regex in _regexes(pattern):
        if matched := set(filter(re.compile(regex).fullmatch, keys)):
            return matched
    return set()


def _regexes(pattern: str) -> list[str]:
    key = key_of(pattern)
    return [".*".join(map(re.escape, spelling.split("*"))) for spelling in (key, key.removeprefix("model."))]


def no_match(option: str, pattern: str, keys: Collection[str], what: str = "nothing") -> ShardwrightError:
    names = sorted(filter(None, keys), key=len)
    return ShardwrightError(
        f"{option}: {pattern!r} matches {what} in the model.", suggest(pattern, names) if names else "Remove it."
    )
