"""The trial step that `prepare` takes leaves the user's optimizer as it was, whatever that owns."""

import gc
import itertools
import random
import weakref

import torch

from harness import on_ranks, refusal, train_alone
from zoo.plain import Net

NATIVE = {}  # handle → step count, as an extension module keeps it
_handles = itertools.count()


def create():
    handle = next(_handles)
    NATIVE[handle] = 0
    return handle


def count_step(handle):
    NATIVE[handle] += 1
    return NATIVE[handle]


class Decaying(torch.optim.Optimizer):
    """SGD whose rate is divided by `self.tick()`, so a step too many changes every later one."""

    def __init__(self, params, lr=0.1, normalize=False):
        super().__init__(params, {"lr": lr})
        self.by_norm = normalize
        self.set_up()

    @torch.no_grad()
    def step(self):
        divisor = self.tick()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.sub_(param.grad / (param.grad.norm() if self.by_norm else 1), alpha=group["lr"] / divisor)


class FreesInDel(Decaying):
    def set_up(self):
        self.handle = create()

    def tick(self):
        return count_step(self.handle)

    def __del__(self):
        del NATIVE[self.handle]


class FreesByFinalize(Decaying):
    def set_up(self):
        self.handle = create()
        weakref.finalize(self, NATIVE.pop, self.handle)

    def tick(self):
        return count_step(self.handle)


class Owner:
    def __init__(self):
        self.handle = create()

    def __del__(self):
        del NATIVE[self.handle]


class HoldsAnOwner(Decaying):
    def set_up(self):
        self.parts = {"native": Owner()}

    def tick(self):
        return count_step(self.parts["native"].handle)


class HoldsWhatCannotBeCopied(Decaying):
    def set_up(self):
        self.memory = memoryview(bytearray(1))

    def tick(self):
        self.memory[0] += 1
        return self.memory[0]


class Clock:
    def __init__(self):
        self.ticks = torch.zeros(2)


class KeepsStateInAttributes(Decaying):
    def set_up(self):
        self.clock, self.history, self.calls = Clock(), {"steps": []}, 0
        self.noise, self.dice = torch.Generator().manual_seed(1), random.Random(1)
        self.tick = self.advance

    def advance(self):
        self.clock.ticks += 1
        self.history["steps"].append(1)
        self.calls += 1
        drawn = torch.rand((), generator=self.noise).item() + self.dice.random()
        return self.clock.ticks[0].item() + len(self.history["steps"]) + self.calls + drawn


KINDS = [FreesInDel, FreesByFinalize, HoldsAnOwner, HoldsWhatCannotBeCopied, KeepsStateInAttributes]


@on_ranks(2, ["single", "fsdp", "zero2"], ["cpu"], kind=KINDS)
def test_an_optimizer_that_owns_more_than_its_state_trains_as_alone(job, kind):
    before = set(NATIVE)
    model, opt = job.start(Net, lambda model: kind(model.parameters()))
    gc.collect()
    assert [NATIVE[handle] for handle in NATIVE.keys() - before] == ([0] if kind in KINDS[:3] else [])
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size, lambda model: kind(model.parameters())))


@on_ranks(2, ["zero2"], ["cpu"])
def test_so_does_one_that_is_prepared_after_its_model(job):
    model = job.prepare(job.build(Net))
    opt = job.prepare(FreesInDel(model.parameters()))
    opt = job.prepare(opt)
    gc.collect()
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size, lambda model: FreesInDel(model.parameters())))


@on_ranks(2, ["zero2"], ["cpu"])
def test_a_constructed_twin_has_the_settings_that_only_attributes_show(job):
    with refusal("FreesInDel", "other numbers on flat shards"):
        job.start(Net, lambda model: FreesInDel(model.parameters(), normalize=True))


class GivenItsHandle(FreesInDel):
    def __init__(self, params, handle):
        self.handle = handle
        super().__init__(params)

    def set_up(self):
        """The script has made the handle."""


@on_ranks(2, ["zero2"], ["cpu"])
def test_one_that_can_be_neither_copied_nor_constructed_runs_unsharded(job):
    model = job.build(Net)
    opt = GivenItsHandle(model.parameters(), create())
    with refusal("GivenItsHandle", "cannot be copied", "'handle'", "engine='ddp'"):
        job.prepare(model, opt)
    model, opt = job.prepare(model, opt, engine="ddp", zero_stage=None)
    gc.collect()
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size, lambda model: GivenItsHandle(model.parameters(), create())))
