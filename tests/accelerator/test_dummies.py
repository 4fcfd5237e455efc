"""`DummyOptim` and `DummyScheduler`, which stand for the sections of a DeepSpeed config."""

import copy
import json
import math
import os
import warnings

import pytest
import torch
from accelerate.utils import DeepSpeedPlugin
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

import shardwright as sw
from harness import on_ranks, refusal, sgd, train_alone
from zoo.plain import Net

ZERO = {"zero_optimization": {"stage": 2}, "gradient_clipping": 0, "gradient_accumulation_steps": 2}
ADAM = {"type": "Adam", "params": {"lr": "auto", "weight_decay": "auto", "betas": [0.8, 0.9], "eps": 1e-3}}
AUTO = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
DECAY = {"type": "WarmupDecayLR", "params": AUTO}
# DeepSpeed starts at the lowest rate and moves after each step: along a logarithm for 3 steps, and then down to 0 at 6.
RATES = [0.02 * factor for factor in (0, 0, math.log(2, 3), 1, 1, 2 / 3)]


def accelerator_with(job, config, source="plugin"):
    config, path = copy.deepcopy(ZERO | config), job.folder / f"zero-{job.rank}.json"
    path.write_text(json.dumps(config))
    if source == "accelerate launch":
        os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(path))
        return sw.Accelerator(cpu=True)
    if source == "config":
        return sw.Accelerator(cpu=True, config=path)
    return sw.Accelerator(cpu=True, deepspeed_plugin=DeepSpeedPlugin(config))


def run(job, accelerator, model, opt, schedule, steps):
    for step in steps:
        for index in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(**job.batch(model, step, index)))
                opt.step()
                if schedule:
                    schedule.step()
                opt.zero_grad()


def at_rates(job, optimizer, rates):
    model = job.build_alone(Net)
    opt = optimizer(model.parameters())
    for step, rate in enumerate(rates):
        opt.param_groups[0]["lr"] = rate
        job.run_alone(model, opt, [step], accumulate=2)
    return model


@on_ranks(2, ["zero2"], ["cpu"], fresh=True, source=["plugin", "config", "accelerate launch"])
def test_a_script_that_asks_the_plugin_gets_deepspeeds_optimizer_and_schedule_and_resumes(job, source):
    def start():
        accelerator = accelerator_with(job, {"optimizer": ADAM, "scheduler": DECAY}, source)
        assert accelerator.state.deepspeed_plugin.deepspeed_config["optimizer"] == ADAM
        assert "scheduler" in accelerator.deepspeed_config
        model = job.build(Net)
        opt = DummyOptim(model.parameters(), lr=0.02, weight_decay=0.1)
        return accelerator, *accelerator.prepare(model, opt, DummyScheduler(opt, 12, warmup_num_steps=3))

    warnings.filterwarnings("error", ".*DeepSpeed would build")
    first = start()
    run(job, *first, range(4))
    first[0].save_state(job.folder / "state")
    accelerator, model, opt, schedule = start()
    accelerator.load_state(job.folder / "state")
    run(job, accelerator, model, opt, schedule, range(4, 6))
    assert schedule.get_last_lr() == [pytest.approx(0.02 / 3)]
    adam = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}
    job.assert_weights(model, at_rates(job, lambda params: torch.optim.AdamW(params, **adam), RATES))


@on_ranks(2, ["zero2"], ["cpu"], fresh=True)
def test_the_other_pairings(job):
    step_down = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    plain_sgd, rates = {"type": "SGD", "params": {"lr": 0.1}}, [0.1, 0.05, 0.025]

    def halving(opt):
        return torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)

    for config, own_optimizer, dummy in [
        ({"optimizer": plain_sgd}, False, lambda opt: DummyScheduler(opt, lr_scheduler_callable=halving)),
        ({"optimizer": plain_sgd, "scheduler": step_down}, False, lambda opt: None),
        ({"scheduler": step_down}, True, DummyScheduler),
    ]:
        accelerator, model = accelerator_with(job, config), job.build(Net)
        opt = torch.optim.SGD(model.parameters(), 0.1) if own_optimizer else DummyOptim(model.parameters())
        model, opt, schedule = accelerator.prepare(model, opt, dummy(opt))
        run(job, accelerator, model, opt, schedule, range(3))
        job.assert_weights(model, at_rates(job, torch.optim.SGD, rates))


@on_ranks(1, ["zero2"], ["cpu"], fresh=True)
def test_a_script_that_keeps_its_own_is_told_what_deepspeed_would_have_built(job):
    accelerator, model = accelerator_with(job, {"scheduler": DECAY}), job.build(Net)
    opt = sgd(model)
    with pytest.warns(UserWarning, match="own scheduler, WarmupDecayLR, which warms up along a logarithm"):
        model, opt, schedule = accelerator.prepare(model, opt, torch.optim.lr_scheduler.ConstantLR(opt, 1.0))
    run(job, accelerator, model, opt, schedule, range(3))
    job.assert_weights(model, train_alone(Net, 1, accumulate=2))


@on_ranks(1, ["zero2"], ["cpu"], fresh=True)
def test_adam_is_the_variant_that_deepspeed_would_build(job):
    for name, params, kind, decay in [
        ("Adam", {}, torch.optim.AdamW, 0),
        ("adam", {"adam_w_mode": False, "bias_correction": True}, torch.optim.Adam, 0),
        ("AdamW", {"adam_w_mode": False, "torch_adam": True}, torch.optim.AdamW, 0.01),
    ]:
        accelerator, model = accelerator_with(job, {"optimizer": {"type": name, "params": params}}), Net()
        _, opt = accelerator.prepare(model, DummyOptim(model.parameters(), lr=5, weight_decay=5))
        assert type(opt.optimizer).__name__ == kind.__name__
        assert (opt.defaults["lr"], opt.defaults["weight_decay"]) == (1e-3, decay)


@on_ranks(2, ["zero2"], ["cpu"], fresh=True)
def test_what_cannot_be_built_is_refused_before_anything_changes(job):
    model = job.build(Net)
    for config, phrases in [
        ({}, ["DummyOptim", "there is none"]),
        ({"optimizer": ADAM}, ["DummyScheduler", "lr_scheduler_callable"]),
        ({"optimizer": {"type": "Lamb"}}, ["cannot build DeepSpeed's Lamb"]),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, ["bias_correction"]),
        ({"optimizer": ADAM, "scheduler": DECAY}, ['total_num_steps is "auto"']),
        ({"optimizer": ADAM, "scheduler": {"type": "Warmup"}}, ["no scheduler 'Warmup'", "WarmupLR"]),
    ]:
        opt = DummyOptim(model.parameters())
        with refusal(*phrases):
            accelerator_with(job, config).prepare(model, opt, DummyScheduler(opt))
    with refusal("script's own optimizer", "betas"):
        accelerator_with(job, {"optimizer": ADAM}).prepare(model, sgd(model))
    job.assert_untouched(model, Net)

    accelerator = accelerator_with(job, {"scheduler": DECAY})
    with warnings.catch_warnings(record=True) as caught:
        model, opt = accelerator.prepare(model, sgd(model))
    assert sum("uses the script's scheduler" in str(each.message) for each in caught) == (job.rank == 0)
    run(job, accelerator, model, opt, None, range(3))
    job.assert_weights(model, train_alone(Net, 2, accumulate=2))
