"""The random stream inside a split block, where each rank must drop other elements of its own tokens."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardwright._compat.dispatch import real_tensors
from shardwright.distributed.control import digest


@contextmanager
def own_stream(block: nn.Module, device: torch.device, rank: int) -> Iterator[None]:
    """Draws from a stream that follows from the shared one and the rank. Nothing here waits for the device.

    The shared stream then moves on equally on all ranks, unless the block is not random.
    """
    with real_tensors():  # also while a step is traced
        shared = _state(device)
        _seed(device, digest((zlib.crc32(shared.numpy().tobytes()), rank)))
        seeded = _state(device).numpy().tobytes()
    try:
        yield
    finally:
        with real_tensors():
            has_drawn = _state(device).numpy().tobytes() != seeded
            _restore(device, shared)
    # A rank may draw nothing where another does, if no token of its own goes to an expert with dropout.
    if has_drawn or any(isinstance(each, nn.Dropout) and each.training and each.p > 0 for each in block.modules()):
        torch.rand(1, device=device)


def _state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _restore(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _seed(device: torch.device, seed: int) -> None:
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.get_device_module(device).manual_seed(seed)
