"""Parameters that are tied by their memory alone stay tied, or the script is told."""

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import ALL, on_ranks, refusal


class Autoencoder(nn.Module):
    def __init__(self, tie):
        super().__init__()
        self.encode, self.decode = nn.Linear(4, 4), nn.Linear(4, 4)
        weight, wide = self.encode.weight.detach(), torch.randn(4, 8)
        if tie == "columns":  # in one storage, and among each other, but with no element in common
            self.encode.weight, self.decode.weight = map(nn.Parameter, wide.split(4, 1))
        elif tie == "some columns":
            self.encode.weight, self.decode.weight = nn.Parameter(wide[:, :4]), nn.Parameter(wide[:, 3:7])
        else:
            self.decode.weight = nn.Parameter(weight.t() if tie == "transposed" else weight.clone())

    def forward(self, x):
        return (self.decode(self.encode(x).tanh()) - x).square().mean()

    def batch(self, generator):
        return {"x": torch.randn(3, 4, generator=generator)}


@on_ranks(2, ALL, ["cpu"])
def test_an_engine_keeps_the_tie_or_refuses(job):
    if job.engine in ("single", "ddp"):
        job.assert_trains_as_alone(lambda: Autoencoder("transposed"))
    else:
        with refusal("model.decode.weight shares its memory with model.encode.weight", "clone one", "engine='ddp'"):
            job.start(lambda: Autoencoder("transposed"))
        job.assert_trains_as_alone(lambda: Autoencoder("cloned"))


@pytest.mark.parametrize(("tie", "overlaps"), [("transposed", True), ("some columns", True), ("columns", False)])
def test_a_cast_that_parts_them_warns(tie, overlaps):
    warnings = sw.explain(Autoencoder(tie), precision="bf16-true", device="cpu").to_dict()["warnings"]
    assert any("shares its memory" in each for each in warnings) == overlaps
    assert not sw.explain(Autoencoder(tie).requires_grad_(False), precision="bf16-true").to_dict()["warnings"]
