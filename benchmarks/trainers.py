"""transformers' stock Trainer against `sw.trainer(Trainer)`, on the same arguments and data."""

import gc
import importlib.util
import math
import os
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch

import shardwright as sw
from benchmarks import report
from benchmarks.contenders import steer_to_fsdp, without_our_hooks
from benchmarks.engines import require_engine
from benchmarks.models import SHAPES, seeded
from benchmarks.timing import against, in_turns, synchronize

ROWS, LENGTH = 4, 32  # of a rank's batch
WARM_STEPS = 2
TARGET = 1.02


def measure(run, ranks, tiny):
    if not importlib.util.find_spec("transformers"):
        return {}
    engines = ["single", "ddp", "fsdp"] if ranks > 1 else ["single"]
    if tiny:
        engines = engines[-1:]
    sizes = ("tiny", WARM_STEPS + 1, 1) if tiny else ("small", WARM_STEPS + 8, 5)
    return {name: run(1 if name == "single" else ranks, "trainers.train", name, *sizes) for name in engines}


def tables(found):
    rows = []
    for engine, times in found.items():
        for label, key, target in ((f"Steady step, {engine}", "step", TARGET), ("… and the start", "start", None)):
            stock, ours = times[key]["stock"], times[key]["shardwright"]
            verdict = report.verdict(ours["ratio"]["median"], target)
            rows.append((label, report.duration(stock["seconds"]["median"]), report.ratio(ours), verdict))
    return report.table(("", "stock `Trainer`", "`sw.trainer(Trainer)`", "target"), rows)


def llama(shape):
    from transformers import LlamaConfig, LlamaForCausalLM

    width, inner, shared, depth, vocabulary = SHAPES[shape]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
        num_key_value_heads=shared // 64,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def stock_class(engine):
    from transformers import Trainer

    class Steered(Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            steer_to_fsdp(self.accelerator, "LlamaDecoderLayer")
            self.is_fsdp_enabled = True

    return Steered if engine == "fsdp" else Trainer


def clock(ends):
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_step_end(self, *_args, **_kwargs):
            synchronize()
            ends.append(time.perf_counter())

    return Clock()


def train(engine, shape, steps, rounds):
    """Each sample is a new trainer. Its *start* is the time from its construction to the end of its first step."""
    from transformers import Trainer, TrainingArguments

    world, steps, losses = sw.world(), int(steps), {}
    tokens = seeded(torch.randint, 128, (steps * ROWS * world.size, LENGTH))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    settings = {"max_steps": steps, "per_device_train_batch_size": ROWS, "learning_rate": 1e-3}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    settings |= {"use_cpu": world.device.type == "cpu", "ddp_find_unused_parameters": False}

    def sample(name, kind):
        model, ends = seeded(llama, shape), []
        hooks = nullcontext() if name == "shardwright" else without_our_hooks()
        gc.collect()
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ), hooks:  # accelerate sets variables
            world.barrier()
            start = time.perf_counter()
            trainer = kind(model, TrainingArguments(folder, **settings), train_dataset=dataset, callbacks=[clock(ends)])
            losses[name] = trainer.train().training_loss
        require_engine(name, trainer, engine)
        return {"start": ends[0] - start, "step": (ends[-1] - ends[WARM_STEPS - 1]) / (steps - WARM_STEPS)}

    kinds = {"stock": stock_class(engine), "shardwright": sw.trainer(Trainer, engine=engine)}
    samples = in_turns({name: partial(sample, name, kind) for name, kind in kinds.items()}, int(rounds))
    assert math.isclose(losses["shardwright"], losses["stock"], rel_tol=1e-4), losses
    return {
        key: against({name: [each[key] for each in found] for name, found in samples.items()}, "stock")
        for key in ("start", "step")
    }
