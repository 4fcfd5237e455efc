"""A prepared optimizer, scheduler or loader stays the user's object. Its class gains a mixin, and keeps its name."""

import functools
from typing import Any


@functools.cache
def prepared_class(mixin: type, kind: type) -> type:
    """Returns the class that an object of `kind` takes when it is prepared."""
    names = {"_unprepared": kind, "__module__": kind.__module__, "__doc__": kind.__doc__}
    make: Any = type(kind)
    # An object's class can be changed only to one whose first base has its layout.
    return make(kind.__name__, (make(kind.__name__, (kind,), dict(names)), mixin, kind), names)


def own_class(thing: object) -> type:
    """Returns the class that the object had before it was prepared."""
    return getattr(type(thing), "_unprepared", type(thing))
