"""What a test's body gets on each rank."""

import os
import re
from contextlib import contextmanager

import pytest
import torch

import shardwright as sw
from harness.oracle import assert_close, batches_for, build, loss_of, run_alone, sgd, train_alone
from shardwright.distributed.layout import job_layout

ENGINES = {
    "single": {"engine": "single"},
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp"},
    **{f"zero{stage}": {"engine": "deepspeed", "zero_stage": stage} for stage in (1, 2, 3)},
    **{f"fairscale{stage}": {"engine": "fairscale", "zero_stage": stage} for stage in (1, 2)},
}
ALL = tuple(ENGINES)
DISTRIBUTED = ALL[1:]
SHARDED_WEIGHTS = ("fsdp", "zero3")


@contextmanager
def refusal(*phrases):
    """Expects a `ShardwrightError` that says each of the phrases."""
    with pytest.raises(sw.ShardwrightError, match="".join(f"(?=(?s:.*){re.escape(p)})" for p in phrases) or None):
        yield


class Job:
    def __init__(self, engine, device_type, folder):
        self.engine, self.device_type, self.folder = engine, device_type, folder
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_rank = int(os.environ.get("LOCAL_RANK") or self.rank)
        self.device = torch.device(device_type, None if device_type == "cpu" else local_rank)
        self.shards_weights = engine in SHARDED_WEIGHTS
        self.options = {**ENGINES[engine], "device": device_type}
        if ENGINES[engine]["engine"] in ("deepspeed", "fairscale"):
            pytest.importorskip(ENGINES[engine]["engine"])

    @property
    def data_rank(self):
        """As `sw.world()` has it, without starting a process group."""
        return self.rank // job_layout(self.size).group_size

    @property
    def data_size(self):
        return self.size // job_layout(self.size).group_size

    def prepare(self, *objects, **options):
        return sw.prepare(*objects, **{**self.options, **options})

    def build(self, make):
        """Each rank seeds differently, as careless scripts do. Rank 0's model is the oracle's."""
        return build(make, self.rank)

    def build_alone(self, make):
        return build(make)

    def run_alone(self, model, opt, steps=range(3), **settings):
        """The oracle's side of `run`."""
        return run_alone(model, opt, self.data_size, steps, **settings)

    def start(self, make, optimizer=sgd, **options):
        model = self.build(make)
        return self.prepare(model, optimizer(model), **options)

    def batch(self, model, step=0, index=0):
        return batches_for(model, step, self.data_size, index + 1)[index][self.data_rank]

    def run(self, model, opt, steps=range(3), accumulate=1, loss=None, backward=torch.Tensor.backward):
        for step in steps:
            for index in range(accumulate):
                batch = self.batch(model, step, index)
                backward(loss(model, batch) if loss else loss_of(model(**batch)))
                opt.step()
                opt.zero_grad()

    def weights(self, model):
        """The whole weights, on every rank. Replicas that have drifted apart fail here."""
        if not self.shards_weights:
            copies = sw.world().control.gather(
                "weights", [p.detach().float().cpu().tolist() for p in model.parameters()]
            )
            assert all(copy == copies[0] for copy in copies), "the ranks hold different weights"
        return sw.world().control.broadcast(sw.state_dict(model))

    def assert_weights(self, model, expected, tolerance=1e-5):
        """`expected` is the oracle's model, or a state dict."""
        if isinstance(expected, torch.nn.Module):
            expected = {**expected.state_dict(), **getattr(expected, "hidden_state", dict)()}
        # Batch statistics are per rank, and the oracle's have seen every rank's batches.
        weights, statistic = self.weights(model), re.compile("running_|num_batches").search
        assert weights.keys() == expected.keys(), weights.keys() ^ expected.keys()
        assert_close(*({k: v for k, v in side.items() if not statistic(k)} for side in (weights, expected)), tolerance)

    def assert_untouched(self, model, make):
        """After a refusal, the model is the one that `build` made."""
        fresh = self.build(make)
        assert vars(model).keys() == vars(fresh).keys()
        torch.testing.assert_close(model.state_dict(), fresh.state_dict(), atol=0, rtol=0)

    def assert_trains_as_alone(self, make, optimizer=sgd, tolerance=1e-5, loss=None, **options):
        model, opt = self.start(make, optimizer, **options)
        step = {name: options[name] for name in ("accumulate", "max_grad_norm") if name in options}
        self.run(model, opt, accumulate=options.get("accumulate", 1), loss=loss)
        self.assert_weights(model, train_alone(make, self.data_size, optimizer, loss=loss, **step), tolerance)
        return model, opt

    def assert_resumes_as_alone(self, make, optimizer, oracle_optimizer=None, **options):
        """One step, a save, and two more in a new model and optimizer."""
        model, opt = self.start(make, optimizer, **options)
        self.run(model, opt, [0])
        sw.save(self.folder, model, opt)
        model, opt = self.start(make, optimizer, **options)
        sw.load(self.folder, model, opt)
        self.run(model, opt, [1, 2])
        self.assert_weights(model, train_alone(make, self.data_size, oracle_optimizer or optimizer))

    @contextmanager
    def counting(self):
        """Yields a dict that holds, after the block, what the simulated device counted inside it."""
        if self.device_type != "sim":
            pytest.skip("only simulated devices keep counts")
        import simgpu

        names = ("bytes_in", "bytes_out", "syncs", "host_waits", "collectives", "collective_bytes")
        counts = {name: getattr(simgpu.books(self.device), name) for name in names}
        yield counts
        counts.update({name: getattr(simgpu.books(self.device), name) - counts[name] for name in names})
