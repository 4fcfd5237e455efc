"""What the tests of `sw.trainer` share: tiny data, arguments, and the stock class in one process as the oracle."""

import math
import os
import random
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import shardwright as sw
from harness import assert_close

STEP = 4  # samples in one micro-batch of all ranks together
SHARING = ("context_parallel", "tensor_parallel")
QUIET = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "save_strategy": "no"}
# With SGD, a gradient that is wrong by a factor shows in the weights.
TRAINING = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 4, "logging_steps": 1, "max_grad_norm": 0.0}


def texts(count, seed=0):
    """Samples with different numbers of labelled tokens."""
    generator, samples = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        ids = torch.randint(3, 50, (8,), generator=generator)
        samples.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) < ids[0] % 6, -100)})
    return samples


def sentences(count, seed=0):
    generator = random.Random(seed)
    return ["".join(f" w{generator.randrange(3, 50)}" for _ in range(generator.randint(2, 6))) for _ in range(count)]


def tokenizer():
    import tokenizers
    import transformers

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [*special.values(), *(f"w{number}" for number in range(3, 51))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w50"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, model_max_length=32, **special)


def dataset(count, *columns, **others):
    import datasets

    return datasets.Dataset.from_dict({name: sentences(count, seed) for seed, name in enumerate(columns)} | others)


def arguments(folder, ranks, kind=None, **settings):
    """The same global batches on any number of ranks."""
    kind = kind or pytest.importorskip("transformers").TrainingArguments
    sizes = {"per_device_train_batch_size": STEP // ranks, "per_device_eval_batch_size": STEP // ranks}
    # With `deepspeed=`, the arguments start DeepSpeed, which on CPU ranks would compile an operator for inference.
    with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None) if "deepspeed" in settings else nullcontext():
        return kind(output_dir=str(folder), **{**QUIET, **TRAINING, **sizes, **settings})


@contextmanager
def one_process():
    """Inside the block, libraries find no launcher and no process group."""
    from accelerate.state import AcceleratorState

    env = {name: value for name, value in os.environ.items() if "RANK" not in name and "WORLD_SIZE" not in name}
    with (
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch("torch.distributed.is_initialized", bool),
        mock.patch("peft.peft_model.infer_device", lambda: "cpu"),
    ):
        AcceleratorState._reset_state(reset_partial_state=True)
        yield
        AcceleratorState._reset_state(reset_partial_state=True)


class Pair:
    """Builds a class as ours on this job's ranks, and as it is in one process.

    `make(cls, args)` returns a trainer. It starts from the same seed on both sides.
    """

    def __init__(self, job, cls, make, kind=None, **settings):
        self.job, self.cls, self.make, self.kind, self.settings = job, cls, make, kind, settings

    def ours(self, folder="ours", options=None, **settings):
        cls = sw.trainer(self.cls, **{**self.job.options, **(options or {})})
        ranks = self.job.size // math.prod(cls.shardwright_options.get(name, 1) for name in SHARING)
        args = arguments(self.job.folder / folder, ranks, self.kind, **{**self.settings, **settings})
        torch.manual_seed(0)
        return self.make(cls, args)

    @contextmanager
    def stock(self, **settings):
        with one_process():
            folder = self.job.folder / f"stock-{self.job.rank}"
            args = arguments(folder, 1, self.kind, **{**self.settings, "use_cpu": True, **settings})
            torch.manual_seed(0)
            yield self.make(self.cls, args)

    def trained_stock(self, **settings):
        with self.stock(**settings) as stock:
            stock.train()
        sw.world(self.job.device_type).barrier()  # the ranks may read each other's checkpoints
        return stock

    def assert_same(self, ours, stock, keys=("loss", "grad_norm", "learning_rate"), tolerance=1e-5):
        assert_close(self.job.weights(ours.model), {**stock.model.state_dict(), **hidden(stock.model)}, tolerance)
        for key in keys:
            assert logged(stock, key), key
            assert logged(ours, key) == pytest.approx(logged(stock, key), rel=10 * tolerance, abs=1e-6), key

    def assert_trains_as_stock(self, **comparison):
        stock, ours = self.trained_stock(), self.ours()
        ours.train()
        self.assert_same(ours, stock, **comparison)
        return ours, stock


def hidden(model):
    return getattr(model, "hidden_state", dict)()


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def causal(job, model=None, cls=None, samples=16, held_out=7, keywords=None, **settings):
    """A `Trainer` of a tiny Llama."""
    from zoo import real

    def make(cls, args):
        data = {"train_dataset": texts(samples), "eval_dataset": texts(held_out, seed=1)}
        return cls((model or real.llama)(), args, **data, **(keywords() if keywords else {}))

    return Pair(job, cls or pytest.importorskip("transformers").Trainer, make, **settings)


@contextmanager
def warnings_of(job, *phrases):
    """Expects one warning on the main rank that says each of the phrases."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [each for each in caught if all(phrase in str(each.message) for phrase in phrases)]
    assert len(found) == (job.rank == 0), [str(each.message) for each in caught]


def is_sharded(model):
    param = max(model.parameters(), key=lambda param: getattr(param, "ds_numel", param.numel()))
    if hasattr(param, "ds_tensor"):
        return param.ds_tensor.numel() < param.ds_numel
    return hasattr(param, "to_local") and param.to_local().numel() < param.numel()
