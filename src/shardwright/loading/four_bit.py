"""Gives 4-bit weights their values: this rank's share of the bytes where they are sharded, and rank 0's elsewhere."""

from typing import Any

import torch

from shardwright.distributed.control import digest
from shardwright.distributed.fingerprint import fingerprint
from shardwright.errors import ShardwrightError
from shardwright.nested import raw_bytes
from shardwright.paths import display_path
from shardwright.planning.four_bit import is_waiting, parts_of
from shardwright.planning.tensor_info import TensorInfo


def fingerprint_with_scales(tensor: torch.Tensor) -> int:
    """As `fingerprint`, which would see a 4-bit weight's packed values alone."""
    prints = [fingerprint(part) for part in parts_of(tensor)]
    return digest(prints) + 1 if len(prints) > 1 and prints[0] else prints[0]


def is_quantized(info: TensorInfo) -> bool:
    return info.format.packable and not is_waiting(info.tensor)


def own_bytes(info: TensorInfo) -> torch.Tensor:
    """Returns all bytes of the weight that the script built, where that is. A waiting one is quantized there."""
    assert info.four_bit is not None
    return info.four_bit.to_bytes(info.tensor)


def bytes_from(info: TensorInfo, dense: torch.Tensor) -> torch.Tensor:
    """Returns all bytes of the weight, made from the dense values that a file or an initializer gives."""
    assert info.four_bit is not None
    if is_quantized(info):
        raise ShardwrightError(
            f"{display_path(info.path)} is quantized already, so neither weights= nor an initializer can fill it.",
            "Load or build it with its values before prepare().",
        )
    return info.four_bit.to_bytes(info.tensor, dense)


def overwrite(info: TensorInfo, data: torch.Tensor) -> None:
    """Writes another rank's bytes into a quantized weight that stays whole."""
    assert info.four_bit is not None
    weight: Any = info.tensor
    for part, piece in zip(parts_of(weight), info.four_bit.split(data), strict=True):
        raw_bytes(part).copy_(piece)
