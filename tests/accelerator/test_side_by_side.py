"""The same script under accelerate's class and ours."""

import os

import pytest
import torch
from scripts.accelerate_user import train

import shardwright as sw
from harness import DISTRIBUTED, run_on_ranks


def theirs(job, **settings):
    import accelerate

    os.environ["LOCAL_WORLD_SIZE"] = str(job.size)
    return train(accelerate.Accelerator, job.folder, cpu=True, **settings)


def ours(job, **settings):
    return train(sw.Accelerator, job.folder, **settings, **job.options)


def result(body, folder, engine="ddp", device="cpu", **settings):
    return run_on_ranks(body, 2, engine, device, folder, fresh=True, **settings)[0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("style", ["accumulate", "by hand", "split"])
def test_weights_rates_and_metrics_are_accelerates_on_every_engine(style, tmp_path):
    expected = result(theirs, tmp_path / "theirs", style=style)
    for engine in DISTRIBUTED if style == "accumulate" else ("ddp", "zero2"):
        torch.testing.assert_close(result(ours, tmp_path / engine, engine, style=style), expected, atol=1e-5, rtol=0)
        assert sorted(os.listdir(tmp_path / engine / "model")) == sorted(os.listdir(tmp_path / "theirs/model"))


def test_so_they_are_in_bf16(tmp_path):
    settings = {"style": "accumulate", "mixed_precision": "bf16"}
    actual, expected = result(ours, tmp_path / "ours", **settings), result(theirs, tmp_path / "theirs", **settings)
    torch.testing.assert_close(actual["weights"], expected["weights"], atol=1e-5, rtol=0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("saver", "style"), [(theirs, "by hand"), (theirs, "split"), (ours, "split")])
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_a_run_resumes_from_either_classs_checkpoint(saver, style, engine, tmp_path):
    expected = result(saver, tmp_path, style=style)
    resumed = result(ours, tmp_path, engine, "sim", style=style, resume=True)
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)
