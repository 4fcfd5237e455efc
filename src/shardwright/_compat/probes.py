"""What the `check()` of each module here is written with.

A module's `check()` takes milliseconds, needs no process group, changes nothing and raises if the library has changed.
"""

import inspect
from typing import Any


def require(holds: object, what: str) -> None:
    """Raises unless a behaviour, described by `what`, holds."""
    if not holds:
        raise AssertionError(f"it is no longer so that {what}")


def require_attributes(owner: object, *names: str) -> None:
    """Raises unless the module, class or object has each of the attributes."""
    for name in names:
        require(hasattr(owner, name), f"{getattr(owner, '__name__', type(owner).__name__)} has {name}")


def names_used_by(function: Any) -> tuple[str, ...]:
    """Returns the attributes and globals that the code of a function, which may be decorated, names."""
    return inspect.unwrap(function).__code__.co_names
