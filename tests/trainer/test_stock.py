"""The stock Trainer, given a prepared model, is right or refused."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from harness import DISTRIBUTED, assert_close, on_ranks, refusal
from zoo import plain, real
from zoo.trainers import arguments, causal, texts

transformers = pytest.importorskip("transformers")


@on_ranks(2, DISTRIBUTED, ["cpu"], fresh=True)
def test_training_inside_a_second_ddp_is_refused_and_the_advice_works(job):
    stock = causal(job).trained_stock()
    model, args = job.prepare(job.build(real.llama)), arguments(job.folder, job.size, use_cpu=True)
    with refusal("wrapped in DistributedDataParallel", "sw.trainer(Trainer)"):
        transformers.Trainer(sw.unwrap(model), args, train_dataset=texts(16)).train()
    ours = sw.trainer(transformers.Trainer)(job.prepare(job.build(real.llama)), args, train_dataset=texts(16))
    ours.train()
    assert_close(job.weights(ours.model), stock.model.state_dict())


@on_ranks(2, ["single", "ddp", "fsdp"], ["cpu"])
def test_where_the_stock_trainer_wraps_nothing_it_is_right(job):
    stock, model = causal(job).trained_stock(), job.prepare(job.build(real.llama))
    args = arguments(job.folder, 1)  # without use_cpu, accelerate takes each CPU rank for a job of its own
    transformers.Trainer(sw.unwrap(model), args, train_dataset=texts(16)).train()
    assert_close(job.weights(model), stock.model.state_dict())


@on_ranks(2, ["ddp"], ["cpu"])
def test_a_second_ddp_may_still_evaluate(job):
    model = job.prepare(job.build(plain.Net))
    batch = job.batch(model)
    torch.testing.assert_close(DistributedDataParallel(model)(**batch), job.build_alone(plain.Net)(**batch))
