"""A loss may use a tensor from inside a block, with or without the block's output."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import SHARDED_WEIGHTS, on_ranks, refusal, sgd, train_alone
from zoo import plain


class Keeps(plain.Block):
    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(3, plain.WIDTH))

    def forward(self, x):
        self.kept = self.up(self.norm(x)).tanh()
        output = x + self.down(self.kept)
        self.balance = F.linear(output, self.router).softmax(-1).mean(0).square().sum()  # made after the output
        return output


class Keeper(plain.Net):
    def __init__(self):
        super().__init__()
        self.blocks, self.captured = nn.ModuleList(Keeps() for _ in range(3)), []
        self.blocks[1].norm.register_forward_hook(self.capture)

    def capture(self, _module, _args, output):
        self.captured[:] = [output]


def kept_alone(model, batch):
    model(**batch)
    return (model.blocks[1].kept - 1).square().mean()


def captured_alone(model, batch):
    model(**batch)
    return (model.captured[0] - 1).pow(4).mean() / 50


def with_the_output(model, batch):
    return model(**batch) + sum(block.balance for block in model.blocks) + model.captured[0].pow(4).mean() / 50


def after_an_evaluation(model, batch):
    loss = kept_alone(model, batch)
    with torch.no_grad():
        model(**batch)
    return loss


class Captured(plain.Net):
    """Its blocks have no parameters of their own."""

    capture = Keeper.capture

    def __init__(self):
        super().__init__()
        self.captured = []
        self.blocks[1].up.register_forward_hook(self.capture)


@on_ranks(2, SHARDED_WEIGHTS, ["cpu"])
def test_a_loss_on_a_kept_tensor_trains_as_in_one_process(job):
    job.assert_trains_as_alone(Captured, loss=captured_alone)
    for loss in (captured_alone, with_the_output, after_an_evaluation):
        job.assert_trains_as_alone(Keeper, loss=loss)


@pytest.mark.slow
@on_ranks(2, SHARDED_WEIGHTS, loss=[kept_alone, with_the_output])
def test_so_it_does_with_activation_checkpointing(job, loss):
    job.assert_trains_as_alone(Keeper, loss=loss, activation_checkpointing=True, accumulate=2)


@on_ranks(2, SHARDED_WEIGHTS, ["cpu"], fresh=True, kept_first=[False, True])
def test_it_may_have_a_backward_pass_of_its_own_except_under_zero3(job, kept_first):
    model, opt = job.start(Keeper)
    losses = [model(**job.batch(model)), model.blocks[2].kept.square().mean()]
    losses.pop(kept_first).backward(retain_graph=True)
    if job.engine == "zero3":
        with refusal("a second through the same graph", "engine='ddp'"):
            losses[0].backward()
        return
    losses[0].backward()
    opt.step()
    both = train_alone(
        Keeper, 2, sgd, 1, loss=lambda model, batch: model(**batch) + model.blocks[2].kept.square().mean()
    )
    job.assert_weights(model, both)
