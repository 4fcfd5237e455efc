"""What shardwright raises, and helpers that word it."""

import difflib
from collections.abc import Iterable


class ShardwrightError(RuntimeError):
    """Raised for whatever shardwright cannot do exactly. The message names the cause and a fix.

    Args:
        *lines: What is wrong, any details, and the fix. Empty ones are left out.

    Example:
        try:
            model = sw.prepare(model, engine="fsdp")
        except sw.ShardwrightError as error:
            sys.exit(str(error))
    """

    __module__ = "shardwright"

    def __init__(self, *lines: str) -> None:
        super().__init__("\n  ".join(line for line in lines if line))


def suggest(word: object, choices: Iterable[object]) -> str:
    """Returns a sentence that offers the choice nearest to a mistyped word, and lists them if they are few."""
    names = [str(choice) for choice in choices]
    near = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    guess = f"Did you mean {near[0]!r}? " if near else ""
    return guess + (f"Choose from {listing(names, limit=24)}." if 0 < len(names) <= 24 or not near else "")


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Returns the items with commas between them, cut short after `limit`."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more if names else "nothing"
