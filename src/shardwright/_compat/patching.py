"""Ways to change what a library does while it sets itself up."""

import os
from collections.abc import Iterator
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
