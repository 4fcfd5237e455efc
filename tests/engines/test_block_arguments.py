"""A block may add to a list that it is given, for the blocks after it."""

import torch
from torch import nn

from harness import ALL, on_ranks


class Remembers(nn.Linear):
    def forward(self, x, earlier):
        x = super().forward(x + sum(earlier)).tanh()
        earlier.append(x / 2)
        return x


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 4), nn.ModuleList(Remembers(4, 4) for _ in range(4))

    def batch(self, generator):
        return {"x": torch.randn(3, 4, generator=generator)}

    def forward(self, x):
        x, earlier = self.stem(x), []
        for block in self.blocks:
            x = block(x, earlier=earlier)
        return (x + earlier[1]).square().mean() * len(earlier)


@on_ranks(2, ALL, ["cpu"])
def test_blocks_fill_a_list_for_later_ones(job):
    job.assert_trains_as_alone(Dense, blocks=[Remembers])
