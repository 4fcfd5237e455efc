"""Loops that go their own way around the step are right, or refused by name."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from harness import ALL, DISTRIBUTED, batches_for, on_ranks, refusal, sgd, train_alone
from zoo.plain import Net, NeverUsed, OddShapes

TAKE_GRAD_AWAY = ("zero1", "zero2", "zero3", "fairscale2")


class RunsOut(torch.autograd.Function):
    where = None

    @staticmethod
    def forward(context, x):
        RunsOut.raise_in("forward")
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        RunsOut.raise_in("backward")
        return gradient

    @staticmethod
    def raise_in(where):
        if RunsOut.where == where:
            RunsOut.where = None
            raise torch.OutOfMemoryError("out of memory")


class Hungry(OddShapes):
    """It runs out inside its first block, when the later layers have their gradients."""

    def __init__(self):
        super().__init__()
        self.blocks[0].up.register_forward_hook(lambda _module, _args, output: RunsOut.apply(output))


class HungryAndLarge(Hungry):
    """Its last layers fill a bucket of DDP's, which is on its way when the pass raises."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 1))


def run_out(job, model, where):
    RunsOut.where = where
    with pytest.raises(torch.OutOfMemoryError):
        model(**job.batch(model, 9)).backward()


@on_ranks(2, ALL, where=["forward", "backward"], accumulate=[1, 2])
def test_a_pass_that_ran_out_of_memory_can_be_skipped(job, where, accumulate):
    model, opt = job.start(Hungry, accumulate=accumulate)
    for step in range(3):
        if step == 2 and accumulate > 1 and where == "backward":  # the window is discarded with it
            job.run(model, opt, [8])
        run_out(job, model, where)
        (model if step else opt).zero_grad()
        job.run(model, opt, [step], accumulate)
    job.assert_weights(model, train_alone(Hungry, job.size, accumulate=accumulate))


@on_ranks(2, ["ddp", "zero2"], ["cpu", "sim"], one_rank=True)
def test_so_it_can_when_a_bucket_is_on_its_way(job):
    model, opt = job.start(HungryAndLarge, lambda model: sgd(model, 0.01))
    for step in range(3):
        run_out(job, model, "backward")
        opt.zero_grad()
        job.run(model, opt, [step])
    job.assert_weights(model, train_alone(HungryAndLarge, job.size, lambda model: sgd(model, 0.01)))


@on_ranks(2, ["ddp", "zero1"], ["cpu"])
def test_one_rank_alone_can_try_again_if_it_had_sent_nothing(job):
    model, opt = job.start(Hungry)
    for step in range(3):
        if job.rank == step % 2:
            run_out(job, model, "backward")
            opt.zero_grad()
        job.run(model, opt, [step])
    job.assert_weights(model, train_alone(Hungry, job.size))


@on_ranks(2, DISTRIBUTED, ["cpu"])
def test_trying_again_without_zero_grad_is_refused(job):
    model, opt = job.start(Hungry)
    run_out(job, model, "backward")
    with refusal("a backward pass raised", "model.zero_grad()"):
        job.run(model, opt, [0])
    model.zero_grad()
    job.run(model, opt)
    job.assert_weights(model, train_alone(Hungry, job.size))


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def fused(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)


SCALED = ["plain", "clipped", "accumulated", "fused and clipped"]


@on_ranks(2, ["single", "ddp", "fsdp", "zero2"], ["cpu", "cuda"], case=SCALED)
def test_the_scripts_own_grad_scaler(job, case):
    options = {"accumulate": 2} if case == "accumulated" else {"max_grad_norm": 0.05} if "clipped" in case else {}
    if job.engine == "fsdp" and "fused" in case:
        pytest.skip("fused SGD is refused there")
    optimizer = fused if "fused" in case else sgd
    (model, opt), scaler = job.start(Net, optimizer, **options), torch.amp.GradScaler(job.device_type)

    def train():
        for step in range(3):
            scaler.scale(model(**job.batch(model, step))).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()

    if job.engine in TAKE_GRAD_AWAY or case in ("accumulated", "fused and clipped"):
        with refusal("GradScaler", "precision='fp16'"):
            train()
        job.assert_weights(model, job.build_alone(Net), 0)
    else:
        train()
        job.assert_weights(model, train_alone(Net, job.size, **options))


@on_ranks(2, ["fsdp"], ["cpu"], case=[(fused, False), (fused, True), (adafactor, False)])
def test_an_optimizer_that_fsdp_cannot_run_is_refused_prepared_or_not(job, case):
    optimizer, prepared = case
    model = job.prepare(job.build(Net))
    with refusal(
        "cannot run this", "Leave out fused=True" if optimizer.__name__ == "fused" else "Pass it to prepare()"
    ):
        job.run(model, job.prepare(optimizer(model)) if prepared else optimizer(model))


class LooksTwice(torch.optim.SGD):
    """Takes a second step from the gradients at the weights that the first has left."""

    def step(self, closure=None):
        for _ in range(2):
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            self.descend()
        return loss if closure else None

    @torch.no_grad()
    def descend(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.mul_(0.99).sub_(param.grad, alpha=group["lr"])


def looks_twice(model):
    return LooksTwice(model.parameters(), 0.1)


def step_with_closure(model, opt, batches):
    def closure():
        opt.zero_grad()
        loss = torch.stack([model(**batch) for batch in batches]).mean()
        loss.backward()
        return loss

    return opt.step(closure)


@on_ranks(2, ALL, optimizer=[sgd, looks_twice])
def test_a_closure_runs_as_often_as_the_optimizer_calls_it(job, optimizer):
    (model, opt), alone = job.start(NeverUsed, optimizer), job.build_alone(NeverUsed)
    alone_opt = optimizer(alone)
    for step in range(2):
        own = alone(**job.batch(alone, step))
        loss = step_with_closure(model, opt, [job.batch(model, step)])
        step_with_closure(alone, alone_opt, batches_for(alone, step, job.size)[0])
        if optimizer is sgd:
            torch.testing.assert_close(loss.cpu(), own)
    job.assert_weights(model, alone)


@on_ranks(2, ["single", "fsdp"], ["cpu"])
def test_in_a_window_a_closure_may_run_only_once(job):
    model, opt = job.start(Net, accumulate=2)
    for index in range(2):
        step_with_closure(model, opt, [job.batch(model, 0, index)])
    job.assert_weights(model, train_alone(Net, job.size, steps=1, accumulate=2))
    model, opt = job.start(Net, looks_twice, accumulate=2)
    with refusal("several times a step", "accumulate="):
        for index in range(2):
            step_with_closure(model, opt, [job.batch(model, 0, index)])


@on_ranks(2, ["ddp"], ["cpu"])
def test_an_unprepared_line_search_sees_one_loss_on_all_ranks(job):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    model, alone = job.prepare(job.build(Net)), job.build_alone(Net)
    step_with_closure(model, lbfgs(model), [job.batch(model)])
    step_with_closure(alone, lbfgs(alone), batches_for(alone, 0, job.size)[0])
    job.assert_weights(model, alone, 1e-4)


@on_ranks(2, ["single", "ddp", "fsdp", "zero2"], ["cpu"], prepared=[False, True], fresh=True)
def test_stepping_inside_the_backward_pass(job, prepared):
    model = job.prepare(job.build(Net))
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}
    if prepared:
        job.prepare(*optimizers.values())

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    if job.engine != "zero2":
        for step in range(3):
            model(**job.batch(model, step)).backward()
        job.assert_weights(model, train_alone(Net, job.size, lambda model: torch.optim.SGD(model.parameters(), 0.1)))
    else:
        with refusal("inside the backward pass" if prepared else "was not prepared"):
            model(**job.batch(model)).backward()


class Siamese(Net):
    reentrant = True

    def features(self, x):
        return sum(checkpoint(self.encode, each.requires_grad_(), use_reentrant=self.reentrant) for each in (-x, x * 2))


class SiameseWithoutReentry(Siamese):
    reentrant = False


@on_ranks(2, ALL, ["cpu"], accumulate=[1, 2], fresh=True)
def test_reentrant_checkpointing_with_two_forwards(job, accumulate):
    if job.engine in ("zero2", "zero3", "fairscale2"):
        with refusal("two gradients in one backward pass", "use_reentrant=False"):
            job.assert_trains_as_alone(Siamese, accumulate=accumulate)
        sw.world().barrier()
        job.assert_trains_as_alone(SiameseWithoutReentry, accumulate=accumulate)
    else:
        job.assert_trains_as_alone(Siamese, accumulate=accumulate)


@on_ranks(2, ["single", "ddp", "fsdp"], ["cpu"], held=["the model", "something else"])
def test_an_unprepared_optimizer_is_refused_a_weighted_loss(job, held):
    model, scale = job.prepare(job.build(Net)), nn.Parameter(torch.ones(()))
    opt = torch.optim.SGD(model.parameters() if held == "the model" else [scale], 0.1)
    sw.backward(model(**job.batch(model)) * scale, weight=100)
    with refusal("not prepared", "Pass it to prepare()"):
        opt.step()


@on_ranks(1, ["single"], ["cpu"], prepared=["nothing", "the model", "both"])
def test_another_models_fp16_scale_does_not_reach_an_fp32_one(job, prepared):
    other = job.start(Net, precision="fp16")
    model = job.build(Net)
    opt = sgd(model)
    job.prepare(model if prepared != "nothing" else None, opt if prepared == "both" else None)
    job.run(model, opt, backward=sw.backward)
    job.assert_weights(model, train_alone(Net, 1))
    assert other[1].steps == 0


@on_ranks(2, ["single", "ddp", "fsdp", "zero2"], ["cpu"], through=["torch", "Accelerator"], fresh=True)
def test_value_clipping_does_not_hide_an_fp16_overflow(job, through):
    model = job.build(Net)
    if through == "Accelerator":
        accelerator = sw.Accelerator(mixed_precision="fp16", **job.options)
        model, opt = accelerator.prepare(model, sgd(model))
        backward, clip = accelerator.backward, accelerator.clip_grad_value_
    elif job.engine in TAKE_GRAD_AWAY:
        pytest.skip("torch's clipping is refused there")
    else:
        model, opt = job.prepare(model, sgd(model), precision="fp16")
        backward, clip = sw.backward, torch.nn.utils.clip_grad_value_
    # Only the head's bias overflows, to inf and not to NaN, which a clamp would keep.
    model.head.register_forward_hook(lambda module, _args, output: output + (module.bias - module.bias.detach()) * 1e36)
    backward(model(**job.batch(model)) * 1e-3 * 1e4)
    clip(model.parameters(), 0.1)
    opt.step()
    job.assert_weights(model, job.build_alone(Net), 0)


@on_ranks(2, ["zero1", "zero2", "fairscale1", "fairscale2", "ddp"], ["cpu"])
def test_weights_that_are_replaced_through_data_go_on_training(job):
    (model, opt), alone = job.start(Net), job.build_alone(Net)
    alone_opt = sgd(alone)
    for step in range(3):
        job.run(model, opt, [step])
        job.run_alone(alone, alone_opt, [step])
        for weight in (*model.parameters(), *alone.parameters()):
            weight.data = weight.data.clamp(-0.2, 0.2)
    job.assert_weights(model, alone)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_optimizer_may_be_built_after_a_forward_that_had_no_backward(job):
    model = job.prepare(job.build(Net))
    model(**job.batch(model))
    job.run(model, job.prepare(sgd(model)))
    job.assert_weights(model, train_alone(Net, job.size))
