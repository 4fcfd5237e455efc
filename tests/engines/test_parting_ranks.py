"""Ranks that would gather different modules are stopped, wherever they part."""

import torch
from torch import nn

from harness import on_ranks, refusal


class Heads(nn.Module):
    """Its heads have one shape, so no collective would notice a mix-up."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, x, head):
        return self.heads[head](x).sum()


@on_ranks(2, ["fsdp", "zero3"], ["cpu"], fresh=True, with_grad=[False, True], seen=[0, 2])
def test_ranks_that_choose_different_heads(job, with_grad, seen):
    model = job.prepare(job.build(Heads))
    with torch.set_grad_enabled(with_grad):
        for head in range(seen):
            loss = model(torch.ones(4), head)
            if with_grad:
                loss.backward()
        with refusal("model.heads.0", "model.heads.1"):
            model(torch.ones(4), job.rank)
