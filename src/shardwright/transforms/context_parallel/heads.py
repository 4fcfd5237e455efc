"""Trades tokens for heads around an attention function, with one all-to-all each way.

Queries, keys and values are `(..., heads, tokens, features)`. Neither tokens nor heads are padded.
"""

import math

import torch

from shardwright.errors import ShardwrightError
from shardwright.transforms.context_parallel.collectives import Partition, exchange, share


class Heads:
    """The query heads of one attention call, of which each rank takes a run."""

    def __init__(self, count: int, tokens: Partition) -> None:
        self.count, self.tokens, self.ranks = count, tokens, tokens.ranks
        self.partition = Partition(tokens.ranks, count)
        self.first, self.size = self._run(self.ranks.rank, count)

    def _run(self, rank: int, count: int) -> tuple[int, int]:
        """Returns the first of the `count` heads that a rank's queries use, and their number.

        A rank that has no head computes the last one, and sends none of it back.
        """
        start, stop = min(self.partition.start(rank), self.count - 1), self.partition.start(rank + 1)
        group = self.count // count
        return start // group, (stop - 1) // group - start // group + 1

    def take(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Returns all tokens of this rank's heads, given this rank's tokens of all heads."""
        if key.shape[-2] != query.shape[-2]:
            raise ShardwrightError(
                "context_parallel splits self-attention only, and a block's keys are not its queries' tokens, as in "
                "cross-attention or with a cache of the model's own.",
                "Run such a call in a method named generate or inside sw.unsharded(model), or leave context_parallel "
                "out.",
            )
        given, device_type = [query, key, value], query.device.type
        if not query.dtype == key.dtype == value.dtype and torch.is_autocast_enabled(device_type):
            given = [each.to(torch.get_autocast_dtype(device_type)) for each in given]  # as attention itself would
        batch = query.shape[:-3]
        by_token = [each.expand(*batch, -1, -1, -1).movedim(-2, 0) for each in given]
        messages = [self._message(by_token, rank) for rank in range(self.ranks.size)]
        sizes, width = [each.numel() for each in messages], messages[self.ranks.rank].shape[-1]
        send = torch.cat([each.flatten() for each in messages])
        del messages
        received = exchange(send, sizes, [size * math.prod(batch) * width for size in self.tokens.sizes], self.ranks)
        widths = [self._run(self.ranks.rank, each.shape[-3])[1] * each.shape[-1] for each in given]
        parts = received.view(self.tokens.length, *batch, width).split(widths, -1)
        taken = []
        for part, like in zip(parts, given, strict=True):
            heads = torch.unflatten(part, -1, (-1, like.shape[-1])).movedim(0, -2).to(like.dtype)
            taken.append(self._evenly_grouped(heads, like.shape[-3]))
        return taken

    def _message(self, by_token: list[torch.Tensor], rank: int) -> torch.Tensor:
        return torch.cat([each.narrow(-2, *self._run(rank, each.shape[-2])).flatten(-2) for each in by_token], -1)

    def _evenly_grouped(self, heads: torch.Tensor, count: int) -> torch.Tensor:
        """Repeats key heads where this rank's queries begin or end inside a group."""
        group = self.count // count
        if heads.shape[-3] == 1 or (self.first % group == 0 and self.size % group == 0):
            return heads
        used = [head // group - self.first // group for head in range(self.first, self.first + self.size)]
        return torch.cat([heads.narrow(-3, index, 1) for index in used], -3)

    def give_back(self, output: torch.Tensor) -> torch.Tensor:
        """Returns this rank's tokens of all heads. Both are `(..., tokens, heads, features)`."""
        batch, features, tokens = output.shape[:-3], output.shape[-1], self.tokens.own_size
        unit = math.prod(batch) * features
        send = output.narrow(-2, 0, self.partition.own_size).movedim(-3, 0).flatten()
        send_sizes = [size * self.partition.own_size * unit for size in self.tokens.sizes]
        receive_sizes = [tokens * size * unit for size in self.partition.sizes]
        messages = exchange(send, send_sizes, receive_sizes, self.ranks).split(receive_sizes)
        sizes = zip(messages, self.partition.sizes, strict=True)
        return torch.cat([each.view(tokens, *batch, size, features).movedim(0, -3) for each, size in sizes], -2)

    def own(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Returns this rank's heads of a tensor, unless all heads share it."""
        return tensor.narrow(dim, self.first, self.size) if tensor.shape[dim] == self.count else tensor

    def join(self, weights: torch.Tensor) -> torch.Tensor:
        """Returns all ranks' attention weights."""
        return self.partition.join(weights.narrow(1, 0, self.partition.own_size), 1)

    def own_mask(self, mask: torch.Tensor) -> torch.Tensor:
        """Returns a mask or a bias for all tokens of this rank's heads. It may have been cut to this rank's tokens."""
        cut = [dim for dim in (-2, -1) if mask.shape[dim] == self.tokens.own_size]
        if len(cut) == 2:
            raise ShardwrightError(
                "a block builds its attention mask from its own length, which under context_parallel is that of one "
                "rank's tokens.",
                "Build the mask outside the blocks and pass it as an argument, or use is_causal=True.",
            )
        if cut:
            mask = self.all_tokens(mask, cut[0])
        return self.own(mask, -3) if mask.dim() > 2 else mask

    def all_tokens(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        return share(self.tokens.join(part, dim), self.ranks)
