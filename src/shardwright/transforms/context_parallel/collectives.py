"""The collectives of context parallelism, and their gradients.

A *whole* tensor is equal on all ranks of the group, and so is its gradient. A rank's *part* of it has a gradient that
is as many times too large as there are ranks. So has what a parameter gets from that part, and the engine's average
over the ranks then gives the sum over the parts.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardwright.distributed.mesh import MeshDim


class Ranks:
    """The ranks that split one sequence. All communication goes through these three methods."""

    def __init__(self, members: MeshDim) -> None:
        self.rank, self.size = members.rank, members.size
        self.group = members.group

    def all_to_all(self, send: torch.Tensor, send_sizes: list[int], receive_sizes: list[int]) -> torch.Tensor:
        received = send.new_empty(sum(receive_sizes))
        dist.all_to_all_single(received, send, receive_sizes, send_sizes, group=self.group)
        return received

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the ranks' tensors, stacked."""
        gathered = tensor.new_empty(self.size * tensor.numel())
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in older releases
        gather(gathered, tensor.contiguous().view(-1), group=self.group)
        return gathered.view(self.size, *tensor.shape)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the sum of the ranks' tensors."""
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total


@dataclass(frozen=True)
class Partition:
    """Tokens, heads or rows, in one run for each rank. Where the ranks do not divide them, the first get one more."""

    ranks: Ranks
    length: int

    def start(self, rank: int) -> int:
        return rank * (self.length // self.ranks.size) + min(rank, self.length % self.ranks.size)

    @property
    def sizes(self) -> list[int]:
        return [self.start(rank + 1) - self.start(rank) for rank in range(self.ranks.size)]

    @property
    def own_size(self) -> int:
        return self.start(self.ranks.rank + 1) - self.start(self.ranks.rank)

    def own(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Returns a view of this rank's run."""
        return whole.narrow(dim, self.start(self.ranks.rank), self.own_size)

    def gather(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        """Returns all ranks' runs, joined, outside autograd."""
        sizes = self.sizes
        if self.own_size < sizes[0]:
            padding = list(part.shape)
            padding[dim] = 1
            part = torch.cat([part, part.new_zeros(padding)], dim)
        parts = self.ranks.all_gather(part).unbind()
        return torch.cat([each.narrow(dim, 0, size) for each, size in zip(parts, sizes, strict=True)], dim)

    def split(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Returns a copy of this rank's run, so that the whole tensor can be freed."""
        return SplitOff.apply(whole, self, dim)

    def join(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        return Join.apply(part, self, dim)

    def add_up(self, part: torch.Tensor) -> torch.Tensor:
        """Returns the sum of what the ranks have computed from their runs, which is whole."""
        return AddUp.apply(part, self.ranks)


def share(whole: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """Returns a whole activation for use with this rank's part of another. A parameter is left to the engine."""
    if isinstance(whole, torch.nn.Parameter) or not (whole.requires_grad and torch.is_grad_enabled()):
        return whole
    return Share.apply(whole, ranks)


def exchange(send: torch.Tensor, send_sizes: list[int], receive_sizes: list[int], ranks: Ranks) -> torch.Tensor:
    """Sends each rank its run of a flat tensor, and returns what they have sent."""
    return _Exchange.apply(send, send_sizes, receive_sizes, ranks)


class SplitOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, partition: Partition, dim: int) -> torch.Tensor:
        ctx.partition, ctx.dim = partition, dim
        return partition.own(whole, dim).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.partition.gather(gradient / ctx.partition.ranks.size, ctx.dim), None, None


class Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, partition: Partition, dim: int) -> torch.Tensor:
        ctx.partition, ctx.dim = partition, dim
        return partition.gather(part, dim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.partition.own(gradient, ctx.dim) * ctx.partition.ranks.size, None, None


class Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        ctx.ranks = ranks
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.ranks.all_reduce(gradient / ctx.ranks.size), None


class AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        ctx.ranks = ranks
        return ranks.all_reduce(part)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient * ctx.ranks.size, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, send: torch.Tensor, send_sizes: list[int], receive_sizes: list[int], ranks: Ranks) -> Any:
        ctx.send_sizes, ctx.receive_sizes, ctx.ranks = send_sizes, receive_sizes, ranks
        return ranks.all_to_all(send.contiguous(), send_sizes, receive_sizes)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.ranks.all_to_all(gradient.contiguous(), ctx.receive_sizes, ctx.send_sizes), None, None, None
