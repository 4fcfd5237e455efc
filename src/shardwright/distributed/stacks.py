"""Reads the training thread's Python stack from another thread, to tell which line it is at and whether it waits."""

import os
import sys
import sysconfig
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_AUTOGRAD = _TORCH + "autograd" + os.sep
_DISTRIBUTED = _TORCH + "distributed" + os.sep
_ENGINES = (f"{os.sep}deepspeed{os.sep}", f"{os.sep}fairscale{os.sep}")
_INSTALLED = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), "<frozen")


def stack_of(*threads: int) -> list[FrameType]:
    """Returns the frames of these threads, one thread after the other, each from its innermost frame outwards."""
    tops, frames = sys._current_frames(), []
    for thread in dict.fromkeys(threads):
        frame = tops.get(thread)
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    tops.clear()  # it holds this very frame, and the cycle would keep the others' tensors alive
    return frames


def script_line(stack: list[FrameType]) -> str:
    """Returns file:line of the innermost frame in the user's own code, or else in a library that is built on torch."""
    foreign = [frame for frame in stack if not frame.f_code.co_filename.startswith((_TORCH, _OURS))]
    own = [frame for frame in foreign if not frame.f_code.co_filename.startswith(_INSTALLED)]
    for frame in own or foreign:
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return ""


def runs_backward(stack: list[FrameType]) -> bool:
    return any(f.f_code.co_name in ("backward", "grad") and f.f_code.co_filename.startswith(_AUTOGRAD) for f in stack)


def in_collective(stack: list[FrameType], communicating: bool) -> bool:
    """Whether the innermost frame is one that waits for collectives. DDP waits inside autograd's own call."""
    file = stack[0].f_code.co_filename if stack else ""
    if file.startswith(_DISTRIBUTED):
        return True
    return communicating and (file.startswith((_AUTOGRAD, _OURS)) or any(name in file for name in _ENGINES))
