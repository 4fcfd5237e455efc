"""`checkpoint-N` opens with `from_pretrained` and resumes anywhere, and `save_model` writes whole weights."""

import os

import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from harness import ALL, assert_close, on_ranks, refusal, run_on_ranks
from zoo import real
from zoo.trainers import causal, warnings_of

transformers = pytest.importorskip("transformers")
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1}
SAVING = {"save_strategy": "steps", "save_steps": 2}


def other_llama():
    """A resumed run must owe nothing to the weights that it was built with."""
    torch.manual_seed(9)
    return real.llama()


def save_run(job):
    ours = causal(job, samples=12, **ADAM, **SAVING, max_steps=5).ours()
    ours.train()
    saved = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "ours/checkpoint-5")
    assert_close(saved.state_dict(), job.weights(ours.model), 0)


def resume_run(job):
    stock = causal(job, samples=12, **ADAM, max_steps=5).trained_stock()
    pair = causal(job, other_llama, samples=12, **ADAM, max_steps=5)
    for step in (2, 4):
        ours = pair.ours("resumed")
        ours.train(str(job.folder / f"ours/checkpoint-{step}"))
        pair.assert_same(ours, stock)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "route", ["fsdp-2 zero3-2", "zero2-2 single-1", "single-1 fsdp-2", "ddp-2 fairscale2-2", "zero3-2 fsdp-4"]
)
def test_a_checkpoint_resumes_on_another_engine_and_rank_count(route, tmp_path):
    for body, (engine, ranks) in zip((save_run, resume_run), (leg.split("-") for leg in route.split()), strict=True):
        run_on_ranks(body, int(ranks), engine, "cpu" if ranks == "4" else "sim", tmp_path)


@on_ranks(2, ALL)
def test_a_checkpoint_of_the_stock_trainer_resumes(job):
    stock = causal(job, **ADAM, **SAVING).trained_stock()
    pair = causal(job, other_llama, **ADAM)
    ours = pair.ours()
    ours.train(str(job.folder / "stock-0/checkpoint-2"))
    pair.assert_same(ours, stock)


@on_ranks(2, ["ddp", "fsdp", "zero3"], whose=["ours", "stock"])
def test_weights_that_are_stored_under_other_keys_resume(job, whose):
    def other():
        torch.manual_seed(9)
        return real.eager_mixtral()

    first = causal(job, real.eager_mixtral, **ADAM, **SAVING)
    stock = first.trained_stock()
    if whose == "ours":
        first.ours().train()
    resumed = causal(job, other, **ADAM).ours("resumed")
    resumed.train(str(job.folder / ("ours" if whose == "ours" else "stock-0") / "checkpoint-2"))
    first.assert_same(resumed, stock)


@on_ranks(2, ["ddp", "fsdp", "zero2"])
def test_dropout_and_the_loss_scale_go_on_as_in_the_unbroken_run(job):
    pair = causal(job, lambda: real.llama(attention_dropout=0.3), **SAVING, fp16=True)
    unbroken, resumed = pair.ours(), pair.ours("resumed")
    unbroken.accelerator.scaler.scale = 2.0**21  # so that the first steps overflow
    unbroken.train()
    assert unbroken.accelerator.scaler.scale < 2.0**21 and unbroken.lr_scheduler.last_epoch < 4
    resumed.train(str(job.folder / "ours/checkpoint-2"))
    assert resumed.accelerator.scaler.scale == unbroken.accelerator.scaler.scale
    assert_close(job.weights(resumed.model), job.weights(unbroken.model), 0)


@on_ranks(2, ["ddp", "fsdp", "zero3"], model=[real.llama, real.lora], only_model=[False, True])
def test_the_best_model_is_loaded_and_old_checkpoints_go(job, model, only_model):
    def metrics():
        scores = iter([0.1, 0.9, 0.2, 0.3])
        return {"compute_metrics": lambda _: {"score": next(scores)}}

    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "eval_strategy": "steps"}
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "save_only_model": only_model}
    ours, stock = causal(job, model, keywords=metrics, **best, **saving).assert_trains_as_stock()
    assert sorted(os.listdir(job.folder / "ours")) == ["checkpoint-2", "checkpoint-4"]
    assert ours.state.best_model_checkpoint.endswith("checkpoint-2")
    name = "model.safetensors" if model is real.llama else "adapter_model.safetensors"
    assert_close(*(load_file(f"{side.state.best_model_checkpoint}/{name}") for side in (ours, stock)))


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_an_adapter_resumes(job):
    pair = causal(job, real.lora, **ADAM, **SAVING)
    stock = pair.trained_stock()
    pair.ours().train()
    for folder in ("ours", "stock-0"):
        resumed = pair.ours("resumed")
        resumed.evaluate()  # which prepares the model before the adapter is loaded
        resumed.train(str(job.folder / folder / "checkpoint-2"))
        pair.assert_same(resumed, stock)


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_a_model_on_the_meta_device_is_filled_from_weights_and_resumes(job):
    def empty():
        with torch.device("meta"):
            return real.llama()

    with causal(job, **SAVING).stock() as stock:
        stock.model.save_pretrained(job.folder / f"start-{job.rank}")
        stock.train()
    sw.world().barrier()
    pair = causal(job, empty)
    for checkpoint in (None, str(job.folder / "stock-0/checkpoint-2")):
        ours = pair.ours(options={"weights": job.folder / "start-0"})
        ours.train(checkpoint)
        pair.assert_same(ours, stock)


class SavesItsOwnWay(transformers.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        if self.args.should_save:
            os.makedirs(output_dir, exist_ok=True)
            torch.save({"norm": self.model.state_dict()["model.norm.weight"].cpu()}, f"{output_dir}/norm.pt")


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_a_subclass_that_saves_on_the_main_rank_gets_whole_weights(job):
    _, stock = causal(job, cls=SavesItsOwnWay, **SAVING).assert_trains_as_stock()
    assert_close(torch.load(job.folder / "ours/checkpoint-4/norm.pt"), {"norm": stock.model.model.norm.weight.data})


@on_ranks(2, ["ddp", "zero2", "fsdp"], fresh=True)
def test_the_main_rank_may_save_alone_unless_the_weights_are_sharded(job):
    ours = causal(job, max_steps=1).ours()
    ours.train()
    if job.rank == 0 and job.shards_weights:
        with refusal("save_model() needs every rank", "Call it on every rank"):
            ours.save_model()
    elif job.rank == 0:
        ours.save_model()
    sw.world().barrier()
    assert (job.folder / "ours/model.safetensors").exists() != job.shards_weights


@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_a_failure_to_write_reaches_every_rank(job):
    ours = causal(job, **SAVING).ours()
    if job.rank == 0:
        (job.folder / "ours/checkpoint-2/training_args.bin").mkdir(parents=True)
    with pytest.raises((RuntimeError, OSError), match="directory"):
        ours.train()


@on_ranks(2, ["fsdp"], ["cpu"])
def test_what_cannot_be_resumed_exactly_is_said(job):
    pair = causal(job, **SAVING)
    pair.ours().train()
    folder = job.folder / "ours/checkpoint-2"
    with warnings_of(job, "a step took 4 samples", "takes 8 now"):
        pair.ours("resumed", gradient_accumulation_steps=2).train(str(folder))
    with sw.world().main_first():
        (folder / "shardwright.json").unlink(missing_ok=True)
    with warnings_of(job, "holds no optimizer"):
        pair.ours("resumed").train(str(folder))
    (folder / "global_step2").mkdir(exist_ok=True)
    with refusal("under FSDP or DeepSpeed (global_step2)"):
        pair.ours("resumed").train(str(folder))
    with refusal("is not a finished checkpoint"):
        pair.ours("resumed").train(str(job.folder))


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_a_best_model_that_is_stored_under_other_keys_is_loaded_whole(job):
    def metrics():
        scores = iter([0.1, 0.9, 0.2, 0.3])
        return {"compute_metrics": lambda _: {"score": next(scores)}}

    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "eval_strategy": "steps"}
    ours = causal(job, real.eager_mixtral, keywords=metrics, **best, save_strategy="steps", save_steps=1).ours()
    ours.train()
    stored = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "ours/checkpoint-2")
    assert_close(job.weights(ours.model), stored.state_dict())
