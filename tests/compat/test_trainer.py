"""The stock Trainer calls the private methods that we override, in the order that we count on."""

import pytest
import torch

from harness import on_ranks
from zoo import real
from zoo.trainers import arguments, texts

transformers = pytest.importorskip("transformers")


@on_ranks(1, ["single"], ["cpu"])
def test_a_resumed_run_loads_weights_first_and_saves_through_the_methods_that_we_replace(job):
    from shardwright._compat import trainer as private

    saving = [private.SAVE_CHECKPOINT, private.WRITE_MODEL, private.SAVE_OPTIMIZER, private.SAVE_SCALER]
    loading = [private.LOAD_WEIGHTS, private.LOAD_OPTIMIZER, private.LOAD_SCALER, private.LOAD_RNG]
    expected, calls = [private.MOVE_MODEL, *loading, *saving, private.LOAD_BEST], []

    def noting(name):
        return lambda self, *a, **k: calls.append(name) or getattr(transformers.Trainer, name)(self, *a, **k)

    def build(cls):
        steps = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "max_steps": 2}
        args = arguments(job.folder, 1, **steps, load_best_model_at_end=True)
        return cls(real.llama(), args, train_dataset=texts(8), eval_dataset=texts(2))

    build(transformers.Trainer).train()
    build(type("Noting", (transformers.Trainer,), {n: noting(n) for n in expected})).train(f"{job.folder}/checkpoint-1")
    assert calls == expected


@on_ranks(1, ["single"], ["cpu"])
def test_the_arguments_show_the_device_that_we_set_and_new_ones_reset_the_shared_state(job):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    from shardwright._compat import trainer as private

    args = arguments(job.folder, 1)
    private.set_device(args, torch.device("meta"))
    assert (args.device.type, args.n_gpu) == ("meta", 1)
    accelerator, restore = Accelerator(), private.remember_states()
    arguments(job.folder, 1)
    assert not AcceleratorState._shared_state
    restore()
    assert accelerator.num_processes == 1
    assert private.accelerate_sees(1, accelerator.device)
