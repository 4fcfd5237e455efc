"""Trainers whose ranks share batches end with the weights, logs and predictions of the stock class in one process."""

import pytest
import torch

import shardwright as sw
from harness import assert_close, on_ranks, refusal
from zoo import real
from zoo.trainers import STEP, Pair, causal, dataset, texts, tokenizer

CONTEXT, TENSOR = {"context_parallel": 2}, {"tensor_parallel": 2}
COUNTING = {"include_num_input_tokens_seen": "all", "max_grad_norm": 0.5, "gradient_accumulation_steps": 2}
KEYS = ("loss", "grad_norm", "learning_rate", "epoch")


def assert_trains_evaluates_and_resumes_as_stock(job, first, second):
    pair = causal(job, samples=24, **COUNTING, max_steps=3, save_strategy="steps", save_steps=2)
    with pair.stock() as stock:
        stock.train()
        expected = stock.predict(texts(7, seed=1))
    ours = pair.ours(options=first)
    ours.train()
    pair.assert_same(ours, stock, (*KEYS, "num_input_tokens_seen"))
    assert ours.get_total_train_batch_size(ours.args) == 2 * STEP
    assert ours.state.total_flos == pytest.approx(stock.state.total_flos)
    found = ours.predict(texts(7, seed=1))
    torch.testing.assert_close(found[:2], expected[:2], atol=1e-5, rtol=0)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    resumed = pair.ours("resumed", options=second)
    resumed.train(resume_from_checkpoint=str(job.folder / "ours/checkpoint-2"))
    pair.assert_same(resumed, stock, KEYS)
    with refusal("was prepared with", "tensor_parallel=2", "same sizes"):
        sw.trainer(pair.cls, **job.options)(resumed.model, resumed.args)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_trainer_under_one_kind_and_then_the_other(job):
    assert_trains_evaluates_and_resumes_as_stock(job, CONTEXT, TENSOR)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"], timeout=120)
def test_trainer_beside_data_parallelism_and_then_under_both_kinds(job):
    assert_trains_evaluates_and_resumes_as_stock(job, TENSOR, CONTEXT | TENSOR)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * STEP

    def __getitem__(self, index):
        return dict.fromkeys(("input_ids", "labels"), torch.randint(3, 50, (7,)))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts(2 * STEP))


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_a_parallelism_config_with_workers_streams_and_samplers_that_go_by_rank(job):
    from accelerate import ParallelismConfig
    from transformers import Trainer

    del job.options["engine"]
    for data, settings in [
        (Noisy(), {"dataloader_num_workers": 1}),
        (Stream(), {}),
        (texts(2 * STEP), {"train_sampling_strategy": "batch_rebalance"}),
    ]:
        pair = Pair(job, Trainer, lambda cls, args, data=data: cls(real.llama(), args, train_dataset=data), **settings)
        config = ParallelismConfig(cp_size=2)
        stock = pair.trained_stock(max_steps=2)
        ours = pair.ours(max_steps=2, parallelism_config=config, per_device_train_batch_size=STEP)
        ours.train()
        pair.assert_same(ours, stock)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], options=[CONTEXT, TENSOR], timeout=120)
def test_sft_with_packing_and_dpo_with_a_reference(job, options):
    trl = pytest.importorskip("trl")

    def sft(cls, args):
        data = {"train_dataset": dataset(40, "text"), "eval_dataset": dataset(7, "text")}
        return cls(real.llama(), args, **data, processing_class=tokenizer())

    def dpo(cls, args):
        data = {name: dataset(7, "prompt", "chosen", "rejected") for name in ("train_dataset", "eval_dataset")}
        return cls(real.llama(), real.llama(), args=args, **data, processing_class=tokenizer())

    settings = {"bf16": False, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}
    for pair, key in [
        (Pair(job, trl.SFTTrainer, sft, trl.SFTConfig, **settings, packing=True, max_length=13), "entropy"),
        (Pair(job, trl.DPOTrainer, dpo, trl.DPOConfig, **settings), "rewards/margins"),
    ]:
        stock, ours = pair.trained_stock(), pair.ours(options=options)
        ours.train()
        pair.assert_same(ours, stock, (*KEYS, "eval_loss", "num_tokens", "mean_token_accuracy", key))
    assert_close(job.weights(ours.ref_model), stock.ref_model.state_dict())


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_trainer_that_deals_out_completions_by_rank_is_refused(job):
    trl = pytest.importorskip("trl")

    def make(cls, args):
        data = {"train_dataset": dataset(8, "prompt"), "processing_class": tokenizer()}
        return cls(real.llama(), lambda completions, **_: [0.0] * len(completions), args=args, **data)

    with refusal("GRPOTrainer cannot run with tensor_parallel=2", "Remove tensor_parallel"):
        Pair(job, trl.GRPOTrainer, make, trl.GRPOConfig, bf16=False, num_generations=2).ours(options=TENSOR)
    assert sw.world().data_size == 2
