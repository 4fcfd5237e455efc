"""Tries a split sequence in this process alone, so that advice names `context_parallel` only where it would pass.

Two ranks take turns at running the forward pass. Each gets what the other sent in its latest turn, so after each round
one more collective has its true values.
"""

from dataclasses import replace
from typing import Any

import torch

from shardwright.distributed.device import CPU
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import World
from shardwright.transforms.context_parallel import Ranks
from shardwright.transforms.proof.comparison import compare
from shardwright.transforms.proof.runs import Run, Trial

RANKS = 2


def passes_alone(trial: Trial, world: World) -> bool:
    meshes = [Mesh(replace(world, rank=rank, size=RANKS, device=CPU), context=RANKS) for rank in range(RANKS)]
    sent: list[dict[int, Any]] = [{} for _ in meshes]
    rounds = 0
    try:
        whole = Run(trial, meshes[0]).run()
        while rounds <= len(sent[0]):
            results = [Run(trial, mesh, _Turn(mesh.context.rank, sent)).run() for mesh in meshes]
            rounds += 1
    except Exception:
        return False
    return not any(compare(whole, split, mesh.context) for split, mesh in zip(results, meshes, strict=True))


class _Turn(Ranks):
    def __init__(self, rank: int, sent: list[dict[int, Any]]) -> None:
        self.rank, self.size, self.sent, self.count = rank, len(sent), sent, 0

    def _trade(self, value: Any) -> list[Any]:
        """Returns each rank's value for this collective, or None if it has not had a turn."""
        self.count += 1
        self.sent[self.rank][self.count] = value
        return [each.get(self.count) for each in self.sent]

    def all_to_all(self, send: torch.Tensor, send_sizes: list[int], receive_sizes: list[int]) -> torch.Tensor:
        found = zip(self._trade(send.detach().clone().split(send_sizes)), receive_sizes, strict=True)
        return torch.cat([parts[self.rank] if parts else send.new_zeros(size) for parts, size in found])

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack([tensor if each is None else each for each in self._trade(tensor.detach().clone())])

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.all_gather(tensor).sum(0, dtype=tensor.dtype)
