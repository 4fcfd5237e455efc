"""`sw.trainer(Trainer)` ends with the weights and logs of the stock class in one process."""

import os

import pytest
import torch

import shardwright as sw
from harness import ALL, assert_close, on_ranks, sgd
from zoo import real
from zoo.trainers import Pair, arguments, causal, is_sharded, texts

transformers = pytest.importorskip("transformers")


@on_ranks(2, ALL, ["cpu", "sim"])
def test_it_trains_evaluates_and_saves_as_the_stock_class(job):
    pair = causal(job, samples=20, gradient_accumulation_steps=2, max_grad_norm=0.5, eval_strategy="steps")
    ours, stock = pair.assert_trains_as_stock(keys=("loss", "grad_norm", "learning_rate", "eval_loss", "total_flos"))
    assert is_sharded(ours.model) == (job.shards_weights and job.size > 1)
    assert ours.args.device == ours.model.device == job.device
    ours.save_model(job.folder / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "saved")
    assert_close(saved.state_dict(), stock.model.state_dict())


@on_ranks(2, ALL)
def test_evaluating_first_and_training_twice(job):
    def run(trainer):
        losses = [trainer.evaluate()["eval_loss"]]
        for _ in range(2):
            trainer.train()
            losses.append(trainer.evaluate()["eval_loss"])
        return losses

    pair = causal(job, optim="adamw_torch", learning_rate=0.01, adam_epsilon=1e-3, weight_decay=0.1, max_steps=2)
    with pair.stock() as stock:
        expected = run(stock)
    ours = pair.ours()
    assert run(ours) == pytest.approx(expected, abs=1e-5)
    pair.assert_same(ours, stock)


@on_ranks(2, ["ddp", "fsdp", "zero3"], loss=["the model's", "compute_loss_func"])
def test_a_classifiers_mean_loss_does_not_grow_with_the_ranks(job, loss):
    def cross_entropy(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels)

    def make(cls, args):
        rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"][0] % 2} for row in texts(16)]
        model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**real.TEXT))
        own = cross_entropy if loss == "compute_loss_func" else None
        return cls(model, args, train_dataset=rows, eval_dataset=rows[:8], compute_loss_func=own)

    pair = Pair(job, transformers.Trainer, make, gradient_accumulation_steps=2, eval_strategy="steps", max_steps=2)
    pair.assert_trains_as_stock(keys=("loss", "grad_norm", "eval_loss"))


class Weighted(transformers.Trainer):
    def __init__(self, *args, penalty=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.penalty = penalty

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.penalty * model(input_ids=inputs["input_ids"]).logits.square().mean()

    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.5, momentum=0.9)
        return self.optimizer


@on_ranks(2, ["ddp", "fsdp", "zero2"], order=["above", "below", "twice"])
def test_a_users_subclass_keeps_its_overrides(job, order):
    pair = causal(job, cls=Weighted)
    stock = pair.trained_stock()
    if order == "below":

        class Mine(sw.trainer(transformers.Trainer, **job.options)):
            penalty, compute_loss, create_optimizer = 0.5, Weighted.compute_loss, Weighted.create_optimizer

        torch.manual_seed(0)
        ours = pair.make(Mine, arguments(job.folder, job.size))
        assert type(ours) is Mine
    else:
        pair.cls = Weighted if order == "above" else sw.trainer(Weighted, engine="single", audit=False)
        ours = pair.ours()
        assert isinstance(ours, Weighted) and type(ours).__name__ == "Weighted"
    ours.train()
    pair.assert_same(ours, stock)
    assert is_sharded(ours.model) == (job.shards_weights and job.size > 1)


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_callbacks_see_the_same_events_and_can_stop_the_run(job):
    class Watcher(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []

        def on_optimizer_step(self, args, state, control, optimizer, **_):
            self.seen.append((state.global_step, optimizer.param_groups[0]["lr"]))

        def on_step_end(self, args, state, control, model, **_):
            self.seen.append(type(model).__name__.removeprefix("FSDP"))
            control.should_training_stop = state.global_step == 3

    pair = causal(job, keywords=lambda: {"callbacks": [Watcher]})
    ours, stock = pair.assert_trains_as_stock()
    assert ours.pop_callback(Watcher).seen == stock.pop_callback(Watcher).seen
    assert ours.state.global_step == 3


@on_ranks(2, ["ddp", "fsdp", "zero3", "fairscale2"], given=["optimizers", "model_init", "prepared"])
def test_other_ways_to_give_the_model_and_the_optimizer(job, given):
    def make(cls, args):
        if given == "model_init":
            return cls(model_init=lambda: real.llama(), args=args, train_dataset=texts(16))
        model = real.llama()
        opt = sgd(model)
        if given == "prepared" and cls is not transformers.Trainer:
            model, opt = job.prepare(model, opt)
        return cls(model, args, train_dataset=texts(16), optimizers=(opt, torch.optim.lr_scheduler.StepLR(opt, 2)))

    Pair(job, transformers.Trainer, make).assert_trains_as_stock()


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_a_stream_is_read_once_by_all_ranks_together(job):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(texts(16))

    Pair(
        job, transformers.Trainer, lambda cls, args: cls(real.llama(), args, train_dataset=Stream())
    ).assert_trains_as_stock()


@on_ranks(2, ["fsdp"])
def test_a_trainer_outlives_the_arguments_and_trainers_that_are_built_after_it(job):
    pair = causal(job)
    ours, _ = pair.ours(), pair.ours(options={"engine": "ddp", "precision": "bf16"})
    stock = pair.trained_stock()
    arguments(job.folder, 1)
    ours.train()
    pair.assert_same(ours, stock)


@on_ranks(2, ["fsdp"], fresh=True)
def test_after_drop_in_every_trainer_is_ours(job):
    from shardwright.integrations.transformers import drop_in

    pair = causal(job, cls=Weighted)
    stock = pair.trained_stock()
    os.environ["SHARDWRIGHT_ENGINE"] = "fsdp"
    drop_in()
    args = arguments(job.folder, job.size)
    assert (args.world_size, args.device) == (job.size, job.device)
    torch.manual_seed(0)
    ours = pair.make(Weighted, args)
    ours.train()
    pair.assert_same(ours, stock)
    assert is_sharded(ours.model) == (job.size > 1)
