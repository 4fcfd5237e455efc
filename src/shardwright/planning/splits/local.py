"""What a rank sees of a tensor, of a configuration and of a module."""

from typing import Any

import torch

from shardwright.distributed.sharding import Split


def local_part(whole: torch.Tensor, split: Split, rank: int, ranks: int) -> torch.Tensor:
    """Returns the rank's part of each section, joined."""
    sections = whole.split(list(split.sections), split.dim)
    parts = [section.chunk(ranks, split.dim)[rank] for section in sections]
    return parts[0] if len(parts) == 1 else torch.cat(parts, split.dim)


class LocalConfig:
    """Reads as a module's `config` does, but for some counts, which are a rank's."""

    def __init__(self, config: Any, counts: dict[str, int]) -> None:
        self.whole_config = config
        for name, count in counts.items():
            setattr(self, name, count)

    def __getattr__(self, name: str) -> Any:
        if name == "whole_config":  # as in a copy that is being made
            raise AttributeError(name)
        return getattr(self.whole_config, name)


def look_alike(kind: type, members: dict[str, Any]) -> Any:
    """Returns a subclass that prints as the class does, which is how transformers looks classes up."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    make: Any = type(kind)
    return make(kind.__name__, (kind,), names | members)
