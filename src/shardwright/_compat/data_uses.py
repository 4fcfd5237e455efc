"""Notes which parameters have their `.data` read, through which writes count no version. Their class stays the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright._compat.probes import require

_DATA: Any = vars(torch._C.TensorBase)["data"]
_listeners: list[set[int]] = []


def _get_data(param: nn.Parameter) -> torch.Tensor:
    for used in _listeners:
        used.add(id(param))
    return _DATA.__get__(param)


@contextmanager
def noting_data_uses() -> Iterator[set[int]]:
    """Yields a set that gains the id of each parameter whose `.data` is read inside the block."""
    used: set[int] = set()
    if not _listeners:
        nn.Parameter.data = property(_get_data, _DATA.__set__)  # type: ignore[assignment]
    _listeners.append(used)
    try:
        yield used
    finally:
        _listeners[:] = [other for other in _listeners if other is not used]
        if not _listeners:
            del nn.Parameter.data


def check() -> None:
    require(bool(_listeners) or "data" not in vars(nn.Parameter), "a parameter inherits `.data`")
    read, spared = (nn.Parameter(torch.zeros(1, device="cpu")) for _ in range(2))
    with noting_data_uses() as used:
        read.data.add_(1)
        spared.data = read.detach()
    require(used == {id(read)} and spared.item() == 1, "`.data` can be watched on the class of parameters")
