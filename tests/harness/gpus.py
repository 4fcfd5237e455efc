"""The GPUs that `cuda` cases run on, how ranks share them, and how much time the cases have left."""

import functools
import math
import time
from dataclasses import dataclass

import pytest
import torch

from shardwright import ShardwrightError
from shardwright.cli.sharing import Devices, find_sharing

GPU, GPU_ALONE = "cuda", "cuda-1rank"  # values of a case's `device`
NOT_REACHED = "not reached"


@dataclass
class Settings:
    rehearsal: bool = False  # one simulated device stands in for the GPU
    backend: str | None = None  # the only one to try for sharing
    deadline: float = math.inf


settings = Settings()


@functools.cache
def cuda_devices():
    return torch.cuda.device_count()


def devices():
    if settings.rehearsal:
        return Devices("sim", 1, "simccl", "harness.simgloo")
    return Devices("cuda", cuda_devices(), "nccl", "torch.cuda")


@functools.cache
def sharing():
    """The way in which ranks can share a GPU and its description, or None and why there is none."""
    try:
        found = find_sharing(devices(), [settings.backend] if settings.backend else [])
    except ShardwrightError as error:
        return None, "ranks cannot share a GPU: " + "; ".join(str(error).split("\n  ")[1:-1])
    return found.devices, f"ranks share a GPU {found.describe()}"


def shared_by(ranks):
    """The devices that so many ranks share, or None if each has its own."""
    return sharing()[0] if ranks > devices().count else None


def require(ranks):
    if not devices().count:
        pytest.skip("needs a CUDA device")
    if ranks > devices().count and not shared_by(ranks):
        pytest.skip(sharing()[1])


def seconds_left():
    return settings.deadline - time.monotonic()


def require_time():
    if seconds_left() <= 0:
        pytest.skip(NOT_REACHED)
