"""`TrainingArguments` are honoured, or refused by name."""

import json
import os
from functools import partial
from unittest import mock

import pytest
import torch

import shardwright as sw
from harness import on_ranks, refusal
from shardwright.engines.boundary import engine_of
from zoo import real
from zoo.trainers import Pair, arguments, causal, is_sharded, texts, warnings_of

transformers = pytest.importorskip("transformers")
AUTO = dict.fromkeys("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps".split(), "auto")


def zero(stage, **more):
    sizes = {"reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"}
    halves = {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    return {"zero_optimization": {"stage": stage, **sizes}, "gradient_clipping": "auto", **AUTO, **halves, **more}


def build(job, options=None, model=real.llama, **settings):
    """A trainer whose engine comes from its arguments alone, which are built first, as scripts do."""
    args = arguments(job.folder / "ours", job.size, **settings)
    torch.manual_seed(0)
    cls = sw.trainer(transformers.Trainer, device=job.device_type, **(options or {}))
    return cls(model(), args, train_dataset=texts(16))


@on_ranks(2, ["fsdp"], devices=["cpu", "sim"], fsdp=[True, "full_shard auto_wrap offload"])
def test_fsdp_and_its_config(job, fsdp):
    pair = causal(job)
    stock = pair.trained_stock()
    config = {"transformer_layer_cls_to_wrap": "LlamaMLP", "activation_checkpointing": True, "version": 2}
    ours = build(job, fsdp=fsdp, fsdp_config=config)
    ours.train()
    pair.assert_same(ours, stock)
    options = engine_of(ours.model).options
    assert (options.engine, options.blocks, options.activation_checkpointing) == ("fsdp", ("LlamaMLP",), True)
    assert options.offload == (None if fsdp is True else "all")


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], ["cpu"], source=["option", "fsdp", "fsdp_config"])
def test_fsdp_keeps_weights_for_as_long_as_the_arguments_or_the_option_ask(job, source):
    options, settings = {
        "option": ({"engine": "fsdp", "reshard": "step"}, {}),
        "fsdp": ({}, {"fsdp": "shard_grad_op auto_wrap"}),
        "fsdp_config": ({}, {"fsdp": True, "fsdp_config": {"reshard_after_forward": False}}),
    }[source]
    ours = build(job, options, **settings)
    ours.train()
    causal(job).assert_same(ours, causal(job).trained_stock())
    assert engine_of(ours.model).options.reshard == options.get("reshard", "backward")


@on_ranks(1, ["fsdp"], ["cpu"])
def test_a_script_with_fsdp_also_runs_in_one_process(job):
    ours = build(job, fsdp=True)
    ours.train()
    causal(job).assert_same(ours, causal(job).trained_stock())


@on_ranks(2, ["zero2", "zero3"], ["cpu", "sim"], fresh=True)
def test_deepspeed_with_auto_values(job):
    step = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    start, stage = job.folder / f"start-{job.rank}", job.options["zero_stage"]
    pair = causal(job, **step)
    with pair.stock() as stock:
        stock.model.save_pretrained(start)
        stock.train()
    (start / "zero.json").write_text(json.dumps(zero(stage)))
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, start)
    ours = build(job, model=load, deepspeed=str(start / "zero.json"), **step)
    ours.train()
    pair.assert_same(ours, stock)
    assert engine_of(ours.model).capabilities.stage == stage


@on_ranks(2, ["zero3"], ["cpu"], fresh=True)
def test_a_model_that_transformers_has_loaded_in_deepspeeds_shards(job):
    pair, start = causal(job), job.folder / f"start-{job.rank}"
    with pair.stock() as stock:
        stock.model.save_pretrained(start)
        stock.train()
    config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": "auto"}
    args = arguments(job.folder, job.size, deepspeed=config)
    model = transformers.AutoModelForCausalLM.from_pretrained(start)
    assert model.lm_head.weight.numel() == 0
    ours = sw.trainer(transformers.Trainer)(model, args, train_dataset=texts(16))
    ours.train()
    pair.assert_same(ours, stock)


@on_ranks(2, ["zero2"], ["cpu"])
def test_deepspeeds_optimizer_and_scheduler_are_built_from_its_config(job):
    from deepspeed.runtime.lr_schedules import WarmupDecayLR

    def make(cls, args):
        model = real.llama()
        opt = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.1)
        schedule = WarmupDecayLR(opt, 4, warmup_min_lr=0.001, warmup_max_lr=0.01, warmup_num_steps=2)
        return cls(model, args, train_dataset=texts(16), optimizers=(opt, schedule))

    pair = Pair(job, transformers.Trainer, make)
    stock = pair.trained_stock()
    warmup = {"warmup_min_lr": 0.001, **dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")}
    config = zero(
        2,
        optimizer={"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": 1e-3, "weight_decay": "auto"}},
        scheduler={"type": "WarmupDecayLR", "params": warmup},
    )
    settings = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "warmup_steps": 2}
    settings |= {"deepspeed": config, "use_cpu": True, "save_strategy": "steps", "save_steps": 2}
    for checkpoint in (None, str(job.folder / "ours/checkpoint-2")):
        ours = build(job, **settings)
        ours.train(checkpoint)
        pair.assert_same(ours, stock)


@on_ranks(2, ["ddp", "fsdp", "zero3"], ["cpu"])
def test_bf16_with_activation_checkpointing(job):
    dtypes = set()

    def model():
        built = real.llama()
        built.model.layers[0].mlp.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
        return built

    pair = causal(job, model, bf16=True, use_cpu=True, gradient_checkpointing=True)
    ours, _ = pair.assert_trains_as_stock(tolerance=2e-3)
    assert dtypes == {torch.bfloat16} and ours.model.is_gradient_checkpointing
    assert all(value.dtype == torch.float32 for value in job.weights(ours.model).values())


@on_ranks(2, ["ddp", "fsdp", "fairscale2"], optim=["adafactor", "adamw_torch_fused"], devices=["cpu"])
def test_optim(job, optim):
    settings = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "eval_strategy": "steps", "eval_steps": 2}
    causal(job, optim=optim, **settings).assert_trains_as_stock(tolerance=1e-4)


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_label_smoothing_and_checkpointing_that_begins_after_an_evaluation(job):
    pair = causal(job, label_smoothing_factor=0.2, gradient_checkpointing=True)
    stock, ours = pair.trained_stock(), pair.ours()
    ours.evaluate()
    ours.train()
    pair.assert_same(ours, stock)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_the_step_options_and_the_launchers_variables_reach_trainer(job):
    pair = causal(job, gradient_accumulation_steps=2, max_grad_norm=0.5)
    stock = pair.trained_stock()
    with mock.patch.dict(os.environ, SHARDWRIGHT_ENGINE="fsdp", SHARDWRIGHT_ACCUMULATE="2"):
        ours = build(job, {"max_grad_norm": 0.5}, max_grad_norm=1.0)
        ours.train()
    pair.assert_same(ours, stock)
    assert is_sharded(ours.model)


REFUSED = {
    "accumulate=2 contradicts gradient_accumulation_steps=4": ({"accumulate": 2}, {"gradient_accumulation_steps": 4}),
    "Use optim='galore_adamw'": ({}, {"optim": "galore_adamw_layerwise"}),
    "optim='lomo'": ({}, {"optim": "lomo"}),
    "bf16_full_eval": ({"engine": "fsdp"}, {"bf16_full_eval": True}),
    "xla": ({}, {"fsdp": True, "fsdp_config": {"xla": True}}),
    "reshard_after_froward": ({}, {"fsdp": True, "fsdp_config": {"reshard_after_froward": True}}),
    "torch_compile_backend": ({}, {"torch_compile_backend": "cudagraphs"}),
    "both fsdp and deepspeed": ({}, {"fsdp": True, "deepspeed": zero(2)}),
    "gradient_clipping=3": ({}, {"deepspeed": zero(2, gradient_clipping=3)}),
    "sparse_attention": ({}, {"deepspeed": zero(2, sparse_attention={"mode": "fixed"})}),
}


@on_ranks(2, ["zero2"], ["cpu"])
def test_what_cannot_be_honoured_is_refused_by_name(job):
    for phrase, (options, settings) in REFUSED.items():
        with refusal(phrase):
            build(job, options, use_cpu=True, **settings)
    with warnings_of(job, "have no effect here", "ddp_static_graph"):
        build(job, ddp_static_graph=True)


@on_ranks(1, ["single"], ["cpu"])
def test_mistakes_in_the_call(job):
    class OwnAccelerator(transformers.Trainer):
        def create_accelerator_and_postprocess(self):
            self.accelerator = pytest.importorskip("accelerate").Accelerator()

    with refusal("the class Linear"):
        sw.trainer(torch.nn.Linear)
    with refusal("a Trainer object", "sw.trainer(Trainer)(model, args)"):
        sw.trainer(build(job))
    with refusal("no option 'mixed_precision'", "precision"):
        sw.trainer(transformers.Trainer, mixed_precision="bf16")
    with refusal("builds an accelerator of its own"):
        sw.trainer(OwnAccelerator)(real.llama(), arguments(job.folder, 1))
    renamed = mock.patch.object(transformers.Trainer, "_save_scaler", lambda self, folder: None)
    with renamed, refusal(f"transformers {transformers.__version__}", "_save_scaler"):
        sw.trainer(transformers.Trainer)
