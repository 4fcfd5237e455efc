"""Reads the training thread's Python stack from another thread, to tell which line it is at and whether it waits."""

import os
import sys
import sysconfig
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_AUTOGRAD = _TORCH + "autograd" + os.sep
_DISTRIBUTED = _TORCH + "distributed" + os.sep
_ENGINES = (f"{os.sep}deepspeed{os.sep}", f"{os.sep}fairscale{os.sep}")
_INSTALLED = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), "<frozen")


class Call(NamedTuple):
    """What a frame was doing.

    The frame itself is let go at once. While it is held, its locals outlive its return, and one of the compiler's
    restores the grad mode only when it is freed.
    """

    code: CodeType
    line: int
    instruction: tuple[int, int]  # the frame's id, and the offset in its code

    @classmethod
    def of(cls, frame: FrameType) -> "Call":
        return cls(frame.f_code, frame.f_lineno, (id(frame), frame.f_lasti))

    @property
    def file(self) -> str:
        return self.code.co_filename


def stack_of(*threads: int) -> list[Call]:
    """Returns the calls of these threads, one thread after the other, each from its innermost call outwards."""
    calls = []
    for thread in dict.fromkeys(threads):
        frame = _innermost_frame(thread)
        while frame is not None:
            calls.append(Call.of(frame))
            frame = frame.f_back
    return calls


def mark_innermost(thread: int) -> bool:
    """Marks the thread's innermost frame, and returns whether it had no mark.

    Holding the frame would tell as much, but would keep its callers' variables alive, such as a block's activations.
    The mark is a flag that only a debugger reads, so a frame that is being traced gets none.
    """
    frame = _innermost_frame(thread)
    if frame is None or frame.f_trace is not None or not frame.f_trace_lines:
        return False
    frame.f_trace_lines = False
    return True


def _innermost_frame(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)


def script_line(stack: list[Call]) -> str:
    """Returns file:line of the innermost call in the user's own code, or else in a library that is built on torch."""
    foreign = [call for call in stack if not call.file.startswith((_TORCH, _OURS))]
    own = [call for call in foreign if not call.file.startswith(_INSTALLED)]
    for call in own or foreign:
        return f"{call.file}:{call.line}"
    return ""


def runs_backward(stack: list[Call]) -> bool:
    return any(call.code.co_name in ("backward", "grad") and call.file.startswith(_AUTOGRAD) for call in stack)


def in_collective(stack: list[Call], communicating: bool) -> bool:
    """Whether the innermost call is one that waits for collectives. DDP waits inside autograd's own call."""
    file = stack[0].file if stack else ""
    # A DTensor's collective is awaited by an operator, so the innermost frames are those of torch's dispatcher.
    if any(call.code.co_name == "wait_tensor" and call.file.startswith(_DISTRIBUTED) for call in stack):
        return True
    if file.startswith(_DISTRIBUTED):
        return True
    return communicating and (file.startswith((_AUTOGRAD, _OURS)) or any(name in file for name in _ENGINES))
