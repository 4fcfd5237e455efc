"""Ways to change what a library does while it sets itself up."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def patched(owner: object, **replacements: object) -> Iterator[None]:
    """Replaces attributes of a module, class or object inside the block. It raises if one of them is missing."""
    before = {name: getattr(owner, name) for name in replacements}
    for name, value in replacements.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def environment(**values: str) -> Iterator[None]:
    """Sets environment variables inside the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


class WeakHooks:
    """Holds a library's gradient hooks, so that autograd need not.

    Such a hook refers to the library's optimizer or reducer, and so to every parameter. The garbage collector cannot
    see a cycle that passes through autograd, so with the hook on a parameter none of them would ever be freed.
    """

    def __init__(self) -> None:
        self._hooks: list[Callable[..., None]] = []

    def weaken(self, hook: Callable[..., None]) -> Callable[..., None]:
        """Returns a function that calls the hook for as long as this object lives."""
        self._hooks.append(hook)
        reference = weakref.ref(hook)

        def call(*args: object) -> None:
            if (alive := reference()) is not None:
                alive(*args)

        return call
