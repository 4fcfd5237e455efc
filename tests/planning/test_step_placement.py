"""An optimizer that cannot step the tensors that it would get is refused at `prepare`, with a fix that works."""

import ctypes

import numpy
import pytest
import torch

from harness import adamw, on_ranks, refusal
from zoo.plain import Net


def capturable(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, capturable=True)


class DeviceOnly(torch.optim.SGD):
    def step(self):
        if self.param_groups[0]["params"][0].is_cpu:
            raise RuntimeError("no kernel for the CPU")
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                param.sub_(param.grad, alpha=0.1)


def device_only(model):
    return DeviceOnly(model.parameters())


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp", "zero2", "zero3"], optimizer=[capturable, device_only])
def test_offload_refuses_an_optimizer_that_needs_a_device(job, optimizer):
    cause = "capturable=True" if optimizer is capturable else "no kernel for the CPU"
    for offload in ("optimizer", "all") if job.shards_weights else ("optimizer",):
        model = job.build(Net)
        with refusal(cause, "leave out offload"):
            job.prepare(model, optimizer(model), offload=offload)
        job.assert_untouched(model, Net)
        model = job.prepare(model, offload=offload)
        with refusal(cause, "leave out offload"):
            job.prepare(optimizer(model))


@on_ranks(2, ["fsdp", "zero2"])
def test_either_of_the_two_trains_alone(job):
    model, opt = job.start(Net, capturable)
    job.run(model, opt)
    offloaded, _ = job.assert_trains_as_alone(Net, adamw, offload="optimizer")
    job.assert_weights(model, job.weights(offloaded))


def at_address(tensor):
    return numpy.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


class Native(torch.optim.Optimizer):
    """SGD that goes round torch, as DeepSpeed's CPU Adam does."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    at_address(param)[:] -= group["lr"] * at_address(param.grad)

    def __del__(self):
        """Would free its native object."""


def native(model):
    return Native(model.parameters())


@on_ranks(2, ["fsdp"], ["cpu"])
def test_native_code_is_never_given_a_dtensor(job):
    for offload in (None, "optimizer"):
        job.assert_trains_as_alone(Net, native, offload=offload)
    model = job.prepare(job.build(Net))
    with refusal("Native", "cannot step DTensors", "Pass it to prepare()"):
        job.run(model, native(model))
