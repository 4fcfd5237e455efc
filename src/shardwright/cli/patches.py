"""Changes functions of the libraries in the process that runs the script."""

import functools
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function with `wrapper(function, ...)`, for the rest of this process."""
    inner = getattr(owner, name)
    setattr(owner, name, functools.wraps(inner)(lambda *args, **kwargs: wrapper(inner, *args, **kwargs)))


def change_argument(owner: Any, name: str, keyword: str, position: int, change: Callable[[Any], Any]) -> None:
    """Makes a function take `change(value)` for one argument, whether that comes by keyword or by position."""

    def call(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = change(kwargs[keyword])
        elif position < len(args):
            args = (*args[:position], change(args[position]), *args[position + 1 :])
        return inner(*args, **kwargs)

    around(owner, name, call)
