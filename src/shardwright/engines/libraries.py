"""Recognizes the classes of optional libraries without importing them."""


def inherits(thing: object, package: str, name: str) -> bool:
    """Whether the object is an instance of the package's class of that name."""
    return any(kind.__name__ == name and kind.__module__.partition(".")[0] == package for kind in type(thing).__mro__)
