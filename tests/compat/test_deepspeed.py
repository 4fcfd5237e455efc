"""Canaries for what we rely on in DeepSpeed's start."""

import cProfile
import gc
import os
import pstats

import pytest
from torch import nn

from harness import on_ranks
from shardwright._compat import deepspeed, zero3, zero12
from shardwright._compat.patching import patched


@on_ranks(2, ["zero2"], ["cpu", "sim"])
def test_deepspeed_takes_our_device_and_the_environment_stays(job):
    job.prepare(nn.Linear(1, 1))
    from deepspeed.accelerator import get_accelerator

    before = dict(os.environ)
    with deepspeed.starting(job.device):
        assert get_accelerator().device_name() == job.device.type
    assert os.environ == before and gc.isenabled()


@on_ranks(2, ["zero2"], ["cpu"])
def test_the_checks_pass_and_notice_a_field_that_is_no_longer_read(job):
    deepspeed.select_device(job.device)
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

    for module in (deepspeed, zero12, zero3):
        module.check()
    with patched(Stage3, partition_grads=lambda zero: zero.renamed), pytest.raises(AssertionError, match="_param_ids"):
        zero3.check()


@on_ranks(2, ["zero1", "zero3"], ["cpu"])
def test_no_function_is_called_more_than_ten_times_as_often_for_ten_times_the_tensors(job):
    def calls(layers):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        with cProfile.Profile() as profile:
            job.prepare(model)
        return max(count for _, count, *_ in pstats.Stats(profile).stats.values())

    calls(1)  # imports
    assert calls(200) < 11 * calls(20)
