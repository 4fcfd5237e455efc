"""Tells a `for` statement from a call of `next()`, which the iterator protocol does not.

A script that is saved in the body of a `for` on its last batch has yet to leave that loop, and to run what follows it
(a scheduler's step, its own epoch counter). One that has called `next()` for the last time will not ask again.
"""

import dis
import inspect
from types import FrameType

_LOOPING = frozenset({"FOR_ITER", "SEND", "YIELD_FROM"})


def is_for_loop(frame: FrameType | None) -> bool:
    """Whether the frame is asking for an item in a `for` statement, directly or through generators such as tqdm's."""
    while frame is not None and _instruction(frame) in _LOOPING:
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return True
        frame = frame.f_back
    return False


def _instruction(frame: FrameType) -> str:
    code, offset = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[offset]] == "CACHE":  # an inlined call leaves the frame just behind its instruction
        offset -= 2
    while dis.opname[code[offset]] == "EXTENDED_ARG":
        offset += 2
    return dis.opname[code[offset]]
