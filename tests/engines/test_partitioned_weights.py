"""Under ZeRO and fairscale, what a script does with weights gives one process's result, or is refused with a fix."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import assert_close, on_ranks, refusal, sgd, train_alone
from zoo.plain import Net

WHOLE = ("zero1", "zero2", "fairscale1", "fairscale2")


def clamp(model, _other):
    for param in model.parameters():
        param.data.clamp_(-0.3, 0.3)


def by_row(model, _other):
    model.stem.weight[3:] = 0.1


def by_mask(model, _other):
    weight = model.blocks[0].up.weight
    weight[weight > 0.2] = 0


def by_assignment(model, _other):
    for param in model.parameters():
        param.data = param.data * 0.9


def by_swapping(model, _other):
    first, second = (block.up.weight for block in model.blocks)
    first.data, second.data = second.data, first.data


def towards_the_other(model, other):
    torch._foreach_lerp_(list(model.parameters()), list(other.parameters()), 0.5)


EDITS = (clamp, by_row, by_mask, by_assignment, by_swapping, towards_the_other)


@on_ranks(2, [*WHOLE, "zero3"])
def test_edits_in_the_loop(job):
    (model, opt), alone = job.start(Net), job.build_alone(Net)
    other, alone_other, alone_opt = job.prepare(job.build(Net)), job.build_alone(Net), sgd(alone)

    @torch.no_grad()
    def make(edit):
        edit(alone, alone_other)
        if job.engine != "zero3":
            return edit(model, other)
        with refusal("a parameter is empty", "sw.unsharded(model)"):
            edit(model, other)
        with sw.unsharded(model), sw.unsharded(other):
            edit(model, other)

    def drop_gathered_copies():
        """A parameter that happens to be gathered takes an edit, and one that is not refuses it."""
        if job.engine == "zero3":
            with sw.unsharded(model):
                pass

    for step, edit in enumerate(EDITS):
        model(**job.batch(model, 9))  # which gets no backward pass
        drop_gathered_copies()
        make(edit)
        model(**job.batch(model, step)).backward()
        alone_opt.zero_grad()
        job.run_alone(alone, torch.optim.SGD(alone.parameters(), 0), [step])
        drop_gathered_copies()
        make(edit)
        opt.step()
        opt.zero_grad()
        alone_opt.step()
        make(edit)
        job.assert_weights(model, alone)


class Tempered(Net):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def features(self, x):
        return self.encode(x) * self.temperature


@on_ranks(2, ["zero3"])
def test_a_parameter_that_stays_gathered_may_be_read_and_edited(job):
    (prepared, opt), alone = job.start(Tempered), job.build_alone(Tempered)
    alone_opt = sgd(alone)
    for step in range(3):
        for model in (prepared, alone):
            model.temperature.data.mul_(0.9)
        job.run(prepared, opt, [step], loss=lambda model, batch: model(**batch) + model.temperature.square())
        job.run_alone(alone, alone_opt, [step], loss=lambda model, batch: model(**batch) + model.temperature.square())
        for model in (prepared, alone):
            model.temperature.data = model.temperature.data + 0.1
    job.assert_weights(prepared, alone)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().sum()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Penalized(Net):
    def penalty(self, loss):
        return loss + 0.01 * sum(param.square().sum() for param in self.parameters())

    def fused(self, loss):
        return loss + 0.1 * Squares.apply(self.head.weight)


class PenalizesItself(Penalized):
    def forward(self, x, y):
        return self.penalty(super().forward(x, y))


@on_ranks(2, [*WHOLE, "zero3"])
def test_a_weight_in_the_loss(job):
    for term in ("penalty", "fused"):

        def in_the_loop(model, batch, term=term):
            return getattr(Penalized, term)(model, model(**batch))

        def in_a_method(model, batch, term=term):
            return getattr(model, term)(model(**batch))

        if job.engine == "zero3":
            with refusal("a parameter is empty", "a method of the model that is given a tensor"):
                job.run(*job.start(Penalized), loss=in_the_loop)
        model, opt = job.start(Penalized)
        job.run(model, opt, range(4), loss=in_a_method if job.engine == "zero3" else in_the_loop)
        job.assert_weights(model, train_alone(Penalized, job.size, steps=4, loss=in_the_loop))
    job.assert_trains_as_alone(PenalizesItself, activation_checkpointing=True)


def facts_of(model):
    return [(p.shape, p.numel(), p.dim(), p.size(0), len(p), torch.zeros_like(p).shape) for p in model.parameters()]


@on_ranks(2, ["zero3"])
def test_a_released_parameter_has_its_shape_and_no_silent_values(job):
    (model, opt), alone = job.start(Net), job.build_alone(Net)
    weight, ones = model.head.weight, torch.ones(6, device=job.device)
    reads = [weight.norm, weight.tolist, lambda: weight @ ones, lambda: weight.data, model.head.state_dict]

    def look():
        assert facts_of(model) == facts_of(alone)
        assert ones.half().type_as(weight).dtype == weight.dtype and "sharded" in repr(weight)
        with refusal("gradient cannot be assigned"):
            weight.grad = ones[None]
        for read in reads:
            with refusal("model.head.weight", "sw.unsharded(model)"):
                read()

    assert model.head.to(job.device).weight is weight
    look()
    loss = model(**job.batch(model))
    look()
    loss.backward()
    look()
    opt.step()
    look()


class Capped(nn.Linear):
    def forward(self, x):
        self.cap()
        return super().forward(x)


class Renormed(Capped):
    def cap(self):
        self.weight.data = self.weight.data.renorm(2, 0, 0.4)


class Clamped(Capped):
    def cap(self):
        self.weight.data.clamp_(-0.2, 0.2)


class Follows(Net):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(6, 6).requires_grad_(False)

    def features(self, x):
        if self.training:
            for slow, fast in zip(self.teacher.parameters(), self.stem.parameters(), strict=True):
                slow.data = fast.data * 0.5 + torch.zeros_like(slow)
        return self.encode(x) + self.teacher(x)


class Decays(Net):
    def features(self, x):
        next(self.head.parameters()).data.clamp_(-0.2, 0.2)
        return self.encode(x)


def with_head(kind):
    model = Net()
    model.head = kind(6, 1)
    return model


@on_ranks(2, [*WHOLE, "zero3"])
def test_edits_inside_forward(job):
    for make in (lambda: with_head(Renormed), lambda: with_head(Clamped), Follows, Decays):
        if job.engine != "zero3":
            job.assert_trains_as_alone(make)
            continue
        model, opt = job.start(make)
        with refusal("model.forward() edits model.", "sw.unsharded(model)"):
            job.run(model, opt)
        job.assert_weights(model, job.build_alone(make), 0)


@on_ranks(2, [*WHOLE, "zero3"])
def test_gradients_of_chosen_weights(job):
    (model, opt), alone = job.start(Net), job.build_alone(Net)
    batch, sharded = job.batch(model), job.engine == "zero3"
    if sharded:
        with refusal("`grad` cannot use model.stem.weight", "sw.unsharded(model)"):
            torch.autograd.grad(model(**batch), list(model.parameters()))
    with sw.unsharded(model) if sharded else nullcontext():
        found = torch.autograd.grad(model(**batch), list(model.parameters()))
    expected = torch.autograd.grad(alone(**batch), list(alone.parameters()))
    assert_close(dict(enumerate(found)), dict(enumerate(expected)))

    def only_the_head(loss):
        loss.backward(inputs=list(model.head.parameters()))

    if sharded:
        with refusal("`backward` cannot use model.head.weight", "requires_grad_(False)"):
            job.run(model, opt, backward=only_the_head)
    for each in (model, alone) if sharded else (alone,):
        each.requires_grad_(False).head.requires_grad_(True)
    job.run(model, opt, backward=torch.Tensor.backward if sharded else only_the_head)
    job.assert_weights(model, job.run_alone(alone, sgd(alone)))


@on_ranks(2, ["zero2", "zero3"], ["cpu"])
def test_diffusers_ema(job):
    average = pytest.importorskip("diffusers.training_utils").EMAModel
    model, alone = job.build_alone(Net), job.build_alone(Net)
    ema, alone_ema, alone_opt = average(model.parameters(), 0.5), average(alone.parameters(), 0.5), sgd(alone)
    model, opt = job.prepare(model, sgd(model))
    for step in range(3):
        job.run(model, opt, [step])
        job.run_alone(alone, alone_opt, [step])
        alone_ema.step(alone.parameters())
        if job.engine == "zero3" and step == 2:
            with refusal("sw.unsharded(model)", "sw.EMA"):
                average(model.parameters())
        with sw.unsharded(model) if job.engine == "zero3" else nullcontext():
            ema.step(model.parameters())
    with sw.unsharded(model):
        ema.copy_to(model.parameters())
    alone_ema.copy_to(alone.parameters())
    job.assert_weights(model, alone)
