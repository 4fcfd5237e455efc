"""Runs a test's body on real ranks, across engines and devices.

    @on_ranks(2, engines=ALL, devices=["cpu", "sim"])
    def test_a_model_trains_as_in_one_process(job):
        job.assert_trains_as_alone(Model)

The body runs on every rank, and a failure on any of them fails the test. Ranks are forked from a warm
parent and reused until a test fails, hangs or asks for `fresh=True`.
"""

import functools
import inspect

import pytest

from harness.gpus import GPU, GPU_ALONE
from harness.job import ALL, DISTRIBUTED, ENGINES, SHARDED_WEIGHTS, Job, refusal
from harness.oracle import adamw, assert_close, batches_for, sgd, train_alone
from harness.ranks import run_on_ranks

__all__ = [
    "ALL",
    "DISTRIBUTED",
    "ENGINES",
    "SHARDED_WEIGHTS",
    "Job",
    "adamw",
    "assert_close",
    "batches_for",
    "on_ranks",
    "refusal",
    "run_on_ranks",
    "sgd",
    "train_alone",
]


def on_ranks(
    ranks=2, engines=("ddp",), devices=("sim",), *, fresh=False, timeout=60, env=None, one_rank=False, **cases
):
    """Each further keyword lists the values of one more argument of the test. `single` runs on one rank.

    Wherever `sim` is asked for without `env`, the test also runs on CUDA, and `cuda` asks for that alone. There every
    engine also runs at one rank if the body is known to mean something at one: it lists `single`, or says `one_rank`.
    """
    devices = list(devices)
    if "sim" in devices and not env:
        devices.append(GPU)
    if GPU in devices and ranks > 1 and (one_rank or "single" in engines):
        devices.append(GPU_ALONE)

    def decorate(body):
        @functools.wraps(body)
        def test(engine, device, tmp_path, **arguments):
            size = 1 if engine == "single" or device == GPU_ALONE else ranks
            device = GPU if device == GPU_ALONE else device
            run_on_ranks(body, size, engine, device, tmp_path, fresh=fresh, timeout=timeout, env=env, **arguments)

        names = ["engine", "device", "tmp_path", *cases]
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        test.ranks, test.fresh = ranks, fresh
        test = pytest.mark.parametrize("engine", engines)(test)
        test = pytest.mark.parametrize("device", devices)(test)
        for name, values in cases.items():
            test = pytest.mark.parametrize(name, values, ids=lambda v: getattr(v, "__name__", None))(test)
        return test

    return decorate
