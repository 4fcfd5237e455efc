"""A resumed run is the unbroken one: bit for bit on the same set-up, and to rounding on any other."""

import itertools
import random

import numpy
import pytest
import torch
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import shardwright as sw
from harness import ALL, adamw, assert_close, on_ranks, run_on_ranks, sgd, train_alone
from zoo import plain, real
from zoo.plain import Net


class Noisy(plain.HiddenButTrained):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = torch.nn.BatchNorm1d(6), torch.nn.Parameter(torch.tensor(1.0))
        self.tower = [plain.frozen(torch.nn.Linear(6, 6))]

    def features(self, x):
        noise = random.random() + numpy.random.rand()
        return F.dropout(self.norm(super().features(self.tower[0](x))), 0.3) * self.gain + noise


class Run:
    def __init__(self, job, make, seed, global_batch=6, **options):
        sw.seed(seed)
        model = make()
        opt = adamw(model)
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.02, total_steps=20)
        loader = DataLoader(plain.samples(36), global_batch // job.size, shuffle=True)
        self.objects = self.model, self.opt, self.schedule, self.loader = job.prepare(
            model, opt, schedule, loader, **options
        )
        self.ema = sw.EMA(self.model, 0.5)
        self.objects += (self.ema,)

    def until(self, steps):
        while self.opt.steps < steps:
            for batch in self.loader:
                sw.backward(self.model(**batch))
                self.opt.step()
                self.schedule.step()
                self.opt.zero_grad()
                self.ema.update()
                if self.opt.steps == steps:
                    break
        return self

    def result(self):
        with self.ema.applied():
            averages = {f"average of {key}": value for key, value in sw.state_dict(self.model).items()}
        return {**sw.state_dict(self.model), **averages}


def unbroken(job, make, steps, stop, save=None, **options):
    """Saves on the way, without leaving the loop."""
    run = Run(job, make, 0, **options)

    def on_the_way():
        update()
        if run.opt.stepped and run.opt.steps == stop:
            sw.save(job.folder / "run", *run.objects, extras={"step": stop}, **(save or {}))

    update, run.ema.update = run.ema.update, on_the_way
    return run.until(steps).result()


@on_ranks(2, ALL, ["cpu", "sim"], stop=[2, 3], options=[{"accumulate": 2}])
def test_on_the_same_set_up_it_is_bit_for_bit(job, stop, options):
    expected = unbroken(job, Noisy, 7, stop, **options)
    run = Run(job, Noisy, 1, **options)
    assert sw.load(job.folder, *run.objects) == {"step": stop}
    assert_close(run.until(7).result(), expected, 0)


@on_ranks(2, ["ddp", "fsdp", "zero3"], options=[{"precision": "fp16"}, {"precision": "bf16-true"}], one_rank=True)
def test_so_it_is_in_half_precision_from_a_background_save(job, options):
    expected = unbroken(job, Net, 8, 4, {"background": True}, **options)
    run = Run(job, Net, 1, **options)
    sw.load(job.folder, *run.objects)
    assert_close(run.until(8).result(), expected, 0)


def assert_resumes_with_offload(job, offload):
    expected = unbroken(job, plain.OddShapes, 5, 2, offload=offload)
    run = Run(job, plain.OddShapes, 1, offload=offload)
    sw.load(job.folder, *run.objects)
    moments = [state["exp_avg"] for param, state in run.opt.state.items() if param.dim()]
    assert {moment.device.type for moment in moments} == {"cpu"}
    assert_close(run.until(5).result(), expected, 0)


@on_ranks(2, ["fsdp", "zero1", "zero2", "zero3"], one_rank=True)
def test_so_it_is_with_the_optimizer_offloaded(job):
    assert_resumes_with_offload(job, "optimizer")


@on_ranks(2, ["fsdp", "zero3"], one_rank=True)
def test_so_it_is_with_the_weights_offloaded_too(job):
    assert_resumes_with_offload(job, "all")


def cosine_with_warm_up(opt):
    return pytest.importorskip("transformers").get_cosine_schedule_with_warmup(opt, 2, 9)


def sequential(opt):
    return lr_scheduler.SequentialLR(opt, [lr_scheduler.LinearLR(opt), lr_scheduler.MultiStepLR(opt, [2, 3], 0.5)], [2])


def cyclic(opt):
    return lr_scheduler.CyclicLR(opt, 0.01, 0.1, 2)  # it cycles the momentum too


def on_plateau(opt):
    return lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=2)  # its patience spans the checkpoint


@on_ranks(2, ["fsdp"], ["cpu"], make=[cosine_with_warm_up, sequential, cyclic, on_plateau])
def test_schedulers_of_every_kind_resume_as_in_plain_pytorch(job, make):
    def start():
        model = job.build(Net)
        opt = sgd(model)
        return job.prepare(model, opt, make(opt))

    model, opt, schedule = start()
    alone = job.build_alone(Net)
    alone_opt = sgd(alone)
    alone_schedule, metric, rates = make(alone_opt), [1.0] if make is on_plateau else [], set()
    for step in range(7):
        if step == 3:
            sw.save(job.folder, model, opt, schedule)
            model, opt, schedule = start()
            sw.load(job.folder, model, opt, schedule)
        for name in ("lr", "momentum"):
            assert opt.param_groups[0][name] == alone_opt.param_groups[0][name], f"{name} at step {step}"
        job.run(model, opt, [step])
        job.assert_weights(model, job.run_alone(alone, alone_opt, [step]))
        schedule.step(*metric)
        alone_schedule.step(*metric)
        if step >= 3:
            rates.add(alone_opt.param_groups[0]["lr"])
    assert len(rates) > 1, "the schedule must move after the checkpoint"


def first_leg(job):
    return {key: value.numpy() for key, value in unbroken(job, plain.OddShapes, 8, 3).items()}


def second_leg(job):
    run = Run(job, plain.OddShapes, 1)
    sw.load(job.folder, *run.objects)
    assert (run.opt.steps, run.loader.epoch) == (3, 0)
    return {key: value.numpy() for key, value in run.until(8).result().items()}


def legs():
    for before, after in [*zip(ALL, itertools.cycle(["fsdp", "zero3"])), *zip(itertools.cycle(["zero2", "fsdp"]), ALL)]:
        yield pytest.param(before, after, id=f"{before} to {after}")


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("before", "after"), list(legs()))
def test_on_another_engine_and_rank_count_it_is_the_unbroken_run(before, after, tmp_path):
    expected = run_on_ranks(first_leg, 1 if before == "single" else 2, before, "sim", tmp_path)[0]
    resumed = run_on_ranks(second_leg, 1 if after == "single" else 3, after, "cpu", tmp_path)[0]
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)


def eight_bit(model):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters(), 1e-3)


@on_ranks(2, ["ddp", "fairscale2"], ["cpu"], optimizer=[real.galore, eight_bit])
def test_nested_and_8_bit_state_comes_back_into_a_fresh_optimizer(job, optimizer):
    model, opt = job.start(plain.Wide, optimizer)
    job.run(model, opt, [0])
    sw.save(job.folder, model, opt)
    job.run(model, opt, [1, 2])
    expected = job.weights(model)
    model, opt = job.start(plain.Wide, optimizer, engine="fairscale", zero_stage=1)
    sw.load(job.folder, model, opt)
    job.run(model, opt, [1, 2])
    job.assert_weights(model, expected, 1e-6)


@on_ranks(2, ["fsdp"])
def test_galore_state_that_fsdp_has_sharded_comes_back(job):
    model, opt = job.start(plain.Wide, real.galore)
    job.run(model, opt, [0])
    sw.save(job.folder, model, opt)
    job.run(model, opt, [1, 2])
    expected = job.weights(model)
    for engine in ("fsdp", "fairscale"):
        model, opt = job.start(plain.Wide, real.galore, engine=engine)
        sw.load(job.folder, model, opt)
        job.run(model, opt, [1, 2])
        job.assert_weights(model, expected)


@on_ranks(2, ALL)
def test_a_model_alone_loads_also_unprepared_and_hidden_weights_come_with_it(job):
    model, opt = job.start(plain.Captioner)
    job.run(model, opt)
    sw.save(job.folder, model, opt)
    torch.manual_seed(5)
    other, expected = plain.Captioner(), train_alone(plain.Captioner, job.size)
    assert sw.load(job.folder, other) == {}
    assert_close(other.state_dict(), expected.state_dict())
    assert_close(other.vision_tower[0].state_dict(), expected.vision_tower[0].state_dict(), 0)


@on_ranks(2, ALL)
def test_each_rank_writes_its_share_and_trainable_only_leaves_out_the_base(job):
    def sizes(name):
        return [file.stat().st_size for file in (job.folder / name).rglob("*.safetensors")]

    def make():
        return real.lora_of(real.llama(hidden_size=128, intermediate_size=512))

    model, opt = job.start(make)
    job.run(model, opt, [0])
    sw.save(job.folder / "all", model, opt)
    sw.save(job.folder / "small", model, opt, trainable_only=True)
    whole = sum(weight.nbytes for weight in make().parameters())
    assert len(sizes("all")) == job.size and max(sizes("all")) < whole * (1 / job.size + 0.05)
    assert sum(sizes("small")) < whole * 0.05
    model, opt = job.start(make)
    sw.load(job.folder / "small", model, opt)
    job.run(model, opt, [1, 2])
    job.assert_weights(model, train_alone(make, job.size))
