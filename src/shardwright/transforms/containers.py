"""Lists and dicts among a block's arguments. Whatever replaces a tensor in one makes a copy, which the block fills."""

from collections.abc import MutableMapping
from typing import Any


class Container:
    """A dict or a list among a block's arguments, which it may fill for a later block, as with shared keys."""

    def __init__(self, original: Any, given: Any) -> None:
        self.original, self.given = original, given  # the block gets a copy if any tensor in it is replaced
        self.before = _entries(given)

    def has_changed(self) -> bool:
        now = _entries(self.given)
        return now.keys() != self.before.keys() or any(now[key] is not self.before[key] for key in now)

    def hand_back(self, filled: Any) -> None:
        entries = _entries(filled)
        if isinstance(self.original, list):
            self.original[:] = entries.values()
        else:
            self.original.clear()
            self.original.update(entries)


def _entries(container: Any) -> dict[Any, Any]:
    return dict(enumerate(container) if isinstance(container, list) else container)


def arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def containers_in(came: dict[int | str, Any], given: dict[int | str, Any]) -> dict[int | str, Container]:
    return {key: Container(each, given[key]) for key, each in came.items() if isinstance(each, (list, MutableMapping))}
