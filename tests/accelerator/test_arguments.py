"""accelerate's plugins and handlers, its state, and the five reports through this class."""

import copy
import json
from datetime import timedelta

import pytest
import torch
from accelerate import DistributedType, ParallelismConfig, utils

import shardwright as sw
from harness import ALL, on_ranks, refusal, sgd, train_alone
from zoo import plain, real
from zoo.plain import Net


def trained(job, accelerator, make=Net, accumulate=1):
    model = job.build(make)
    model, opt = accelerator.prepare(model, sgd(model))
    for step in range(3):
        for index in range(accumulate):
            with accelerator.accumulate(model):
                accelerator.backward(model(**job.batch(model, step, index)))
                opt.step()
                opt.zero_grad()
    return model


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], fresh=True, one_rank=True, version=[1, 2])
def test_the_fsdp_plugin(job, version):
    plugin = utils.FullyShardedDataParallelPlugin(version, cpu_offload=True, transformer_cls_names_to_wrap=["Block"])
    accelerator = sw.Accelerator(fsdp_plugin=plugin)
    assert (accelerator.distributed_type, accelerator.device) == (DistributedType.FSDP, job.device)
    assert accelerator.state.fsdp_plugin is plugin and accelerator.state.num_processes == job.size
    model = trained(job, accelerator)
    assert next(model.parameters()).device.type == "cpu"
    job.assert_weights(model, train_alone(Net, job.size))


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], fresh=True, source=["option", "plugin 1", "plugin 2"])
def test_fsdp_keeps_weights_for_as_long_as_the_plugin_or_the_option_asks(job, source):
    if source == "option":
        accelerator = sw.Accelerator(gradient_accumulation_steps=2, engine="fsdp", reshard="step")
        assert accelerator.state.fsdp_plugin.reshard_after_forward is False
    else:
        version, strategy = (1, "SHARD_GRAD_OP") if source == "plugin 1" else (2, False)
        plugin = utils.FullyShardedDataParallelPlugin(version, reshard_after_forward=strategy)
        accelerator = sw.Accelerator(gradient_accumulation_steps=2, fsdp_plugin=plugin)
    model = job.build(Net)
    model, opt = accelerator.prepare(model, sgd(model))
    for step in range(3):
        with job.counting() as counts:
            for index in range(2):
                with accelerator.accumulate(model):
                    accelerator.backward(model(**job.batch(model, step, index)))
                    opt.step()
                    opt.zero_grad()
    assert counts["collectives"] == (6 if source == "option" else 12)
    job.assert_weights(model, train_alone(Net, job.size, accumulate=2))
    assert accelerator.prepare_model(Net(), evaluation_mode=True).stem.weight.device == job.device


@on_ranks(2, ["zero3"], fresh=True)
def test_the_deepspeed_plugin(job):
    plugin = utils.DeepSpeedPlugin(zero_stage=3, gradient_accumulation_steps=2, gradient_clipping=0.05)
    accelerator = sw.Accelerator(deepspeed_plugin=plugin)
    assert (accelerator.distributed_type, accelerator.mixed_precision) == (DistributedType.DEEPSPEED, "no")
    assert (accelerator.deepspeed_plugin.zero_stage, accelerator.gradient_accumulation_steps) == (3, 2)
    job.assert_weights(trained(job, accelerator, accumulate=2), train_alone(Net, 2, accumulate=2, max_grad_norm=0.05))


@on_ranks(2, ["zero2"], ["cpu"], fresh=True)
def test_the_plugin_that_stands_for_a_config_file_shows_its_numbers(job):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    config = job.folder / f"{job.rank}.json"
    config.write_text(json.dumps({"zero_optimization": zero, "gradient_accumulation_steps": 2, "gradient_clipping": 3}))
    plugin = sw.Accelerator(config=str(config), cpu=True).state.deepspeed_plugin
    for shown in (plugin.deepspeed_config, vars(plugin)):
        assert (shown["gradient_accumulation_steps"], shown["gradient_clipping"]) == (2, 3)
    assert (plugin.offload_optimizer_device, plugin.offload_param_device) == ("cpu", "none")
    assert plugin.deepspeed_config["zero_optimization"]["offload_optimizer"]["device"] == "cpu"


@on_ranks(1, ["single"], ["cpu"], fresh=True)
def test_accumulate_beside_accelerates_plugin_is_reported(job):
    plugin = utils.GradientAccumulationPlugin(num_steps=2)
    with pytest.warns(UserWarning, match="no effect here: accumulate"):
        accelerator = sw.Accelerator(gradient_accumulation_plugin=plugin, accumulate=4, **job.options)
    assert accelerator.gradient_accumulation_steps == 2


@on_ranks(2, ["ddp", "zero2"], ["cpu"], fresh=True)
def test_the_scalers_state_dict_is_torchs(job):
    stock = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    accelerator = sw.Accelerator(mixed_precision="fp16", **job.options)
    accelerator.scaler.load_state_dict(stock.state_dict())
    trained(job, accelerator)
    weight = torch.ones((), requires_grad=True)
    for _ in range(3):
        stock.scale(weight).backward()
        stock.step(torch.optim.SGD([weight], 0.1))
        stock.update()
    assert accelerator.scaler.is_enabled() and accelerator.scaler.state_dict() == stock.state_dict()


@on_ranks(2, fresh=True)
def test_the_handlers(job):
    handlers = [
        utils.DistributedDataParallelKwargs(find_unused_parameters=True),
        utils.GradScalerKwargs(init_scale=8.0, growth_interval=2),
        utils.InitProcessGroupKwargs(timeout=timedelta(seconds=77)),
    ]
    accelerator = sw.Accelerator(mixed_precision="fp16", kwargs_handlers=handlers)
    job.assert_weights(trained(job, accelerator, plain.Routed), train_alone(plain.Routed, 2), 2e-3)
    assert (accelerator.scaler.get_scale(), sw.world().control.timeout) == (16.0, 77)
    assert not accelerator.optimizer_step_was_skipped


@on_ranks(1, ["single"], ["cpu"], fresh=True)
def test_what_we_do_not_do_is_refused_by_name(job):
    for phrase, arguments in {
        "fp8": {"mixed_precision": "fp8"},
        "megatron_lm_plugin": {"megatron_lm_plugin": object()},
        "is for 2 ranks (tp_size=2)": {"parallelism_config": ParallelismConfig(tp_size=2)},
        "'precision'": {"precison": "bf16"},
    }.items():
        with refusal(phrase):
            sw.Accelerator(**arguments)


def split_with_a_hidden_half_tower():
    model = plain.Captioner()
    model.vision_tower[0].half()
    return model


@on_ranks(2, ALL, fresh=True)
def test_hidden_towers_and_strays_are_placed(job):
    def make():
        model = split_with_a_hidden_half_tower()
        model.stem.to(job.device)
        return model

    def alone():
        model = split_with_a_hidden_half_tower()
        model.vision_tower[0].float()
        return model

    model = trained(job, sw.Accelerator(**job.options), make)
    assert model.device == job.device
    job.assert_weights(model, train_alone(alone, job.size))


@on_ranks(2, fresh=True)
def test_galore_resumes_through_the_wrapper(job):
    pytest.importorskip("galore_torch")
    accelerator, earlier, model = sw.Accelerator(), job.build_alone(plain.Wide), job.build(plain.Wide)
    earlier_opt = real.galore(earlier)
    job.run_alone(earlier, earlier_opt, [0])
    opt = accelerator.prepare_optimizer(real.galore(model))  # before its model
    model = accelerator.prepare_model(model)
    model.load_state_dict(earlier.state_dict())
    opt.load_state_dict(copy.deepcopy(earlier_opt.state_dict()))
    job.run(model, opt, [1, 2], backward=accelerator.backward)
    job.assert_weights(model, train_alone(plain.Wide, 2, real.galore), 1e-4)


@on_ranks(2, ["ddp", "fsdp"], fresh=True)
def test_hooks_total_limit_and_save_pretrained(job):
    project = utils.ProjectConfiguration(str(job.folder), automatic_checkpoint_naming=True, total_limit=2)
    accelerator, seen = sw.Accelerator(project_config=project, **job.options), []
    model = accelerator.prepare(job.build(real.llama))
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: seen.append((len(models), len(weights))))
    accelerator.register_load_state_pre_hook(lambda models, folder: seen.append(folder))
    for _ in range(3):
        accelerator.save_state()
    accelerator.load_state()
    assert sorted(path.name for path in (job.folder / "checkpoints").iterdir()) == ["checkpoint_1", "checkpoint_2"]
    assert seen == [(1, int(job.engine == "ddp"))] * 3 + [str(job.folder / "checkpoints/checkpoint_2")]
    accelerator.unwrap_model(model).save_pretrained(
        job.folder / "tuned", is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
    )
    accelerator.wait_for_everyone()
    expected = job.build_alone(real.llama)
    torch.testing.assert_close(type(expected).from_pretrained(job.folder / "tuned").state_dict(), expected.state_dict())


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_an_ema_follows_real_steps_and_inherited_helpers_work(job):
    accelerator = sw.Accelerator(gradient_accumulation_steps=2, **job.options)
    model, opt = accelerator.prepare(model := job.build(Net), sgd(model))
    ema = sw.EMA(model, 0.5)
    for step in range(2):
        for index in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(**job.batch(model, step, index)))
                opt.step()
                opt.zero_grad()
            ema.update()
    a, b, c = (train_alone(Net, 2, steps=steps, accumulate=2).state_dict() for steps in range(3))
    with ema.applied():
        job.assert_weights(model, {key: (a[key] + b[key]) / 4 + c[key] / 2 for key in a})
    with accelerator.split_between_processes([1, 2, 3]) as mine:
        assert accelerator.gather_for_metrics(mine) == [1, 2, 3]
    assert len(accelerator.pad_across_processes(torch.ones(1 + job.rank))) == 2
