"""What only a GPU can decide: real overlap of streams, CUDA's optimizers, Triton, and the caching allocator."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardwright as sw
from harness import ALL, adamw, on_ranks, sgd, train_alone
from zoo.plain import Net, OddShapes, samples

BUILT_IN = ("single", "ddp", "fsdp")


def require_cuda(job, what):
    if job.device_type != "cuda":
        pytest.skip(f"{what} is not simulated")


@on_ranks(2, BUILT_IN, ["cuda"], fused=[False, True])
def test_a_capturable_optimizer_trains_and_resumes(job, fused):
    def capturable(model):
        return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, capturable=True, fused=fused)

    job.assert_resumes_as_alone(OddShapes, capturable, oracle_optimizer=adamw)


def keep_busy(device):
    """Queues tens of milliseconds of work, so that the host and other streams get ahead of this one."""
    if device.type == "cuda":
        torch.cuda._sleep(50_000_000)  # clock cycles


class Busy(Net):
    """Each block's weights are read long after the host has asked for it, in the forward and in the backward pass."""

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            keep_busy(x.device)
            x = block(x)
            if x.requires_grad:
                x.register_hook(lambda gradient: keep_busy(gradient.device))
        return x


def run_without_waiting(job, model, opt, steps):
    """The batches go up first, since a copy from pageable memory may wait for the stream."""
    batches = [{name: value.to(job.device) for name, value in job.batch(model, step).items()} for step in steps]
    for batch in batches:
        model(**batch).backward()
        keep_busy(job.device)
        opt.step()
        opt.zero_grad()


@on_ranks(2, ALL, ["cuda"])
def test_steps_and_a_background_save_keep_their_order_on_a_busy_device(job):
    model, opt = job.start(Busy, adamw, max_grad_norm=0.05)
    run_without_waiting(job, model, opt, range(3))
    sw.save(job.folder / "run", model, opt, background=True)
    run_without_waiting(job, model, opt, range(3, 6))
    expected = train_alone(Busy, job.size, adamw, steps=6, max_grad_norm=0.05)
    job.assert_weights(model, expected)
    sw.load(job.folder / "run", model, opt)
    run_without_waiting(job, model, opt, range(3, 6))
    job.assert_weights(model, expected)


@on_ranks(2, ["fsdp", "zero3"], ["cuda"], one_rank=True, offload=[None, "optimizer", "all"])
def test_offloaded_weights_and_their_average_are_whole_on_a_busy_device(job, offload):
    (model, opt), alone = job.start(Busy, offload=offload), job.build_alone(Busy)
    ema, averaged = sw.EMA(model, 0.5), job.build_alone(Busy)
    run_without_waiting(job, model, opt, range(3))
    ema.update()
    job.run_alone(alone, sgd(alone))
    averaged.load_state_dict(
        {key: (value + alone.state_dict()[key]) / 2 for key, value in averaged.state_dict().items()}
    )
    batch = {name: value.to(job.device) for name, value in job.batch(model).items()}
    with torch.no_grad():
        with ema.applied():
            inside = model(**batch)
        after = model(**batch)
        torch.testing.assert_close(
            [inside.cpu(), after.cpu()], [each(**job.batch(model)) for each in (averaged, alone)]
        )


def large():
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(3)))


@on_ranks(2, ALL, ["cuda"], precision=["fp32", "bf16-true"])
def test_weights_that_stream_through_pinned_buffers_arrive_whole_on_a_busy_device(job, precision):
    model = job.build_alone(large)
    expected = job.build_alone(large).to(torch.float32 if precision == "fp32" else torch.bfloat16)
    keep_busy(job.device)
    found = sw.state_dict(job.prepare(model, precision=precision))
    if job.rank == 0:
        torch.testing.assert_close(found, expected.state_dict(), atol=0, rtol=0)


@on_ranks(2, ["single", "ddp"], ["cuda"], workers=[0, 1])
def test_pinned_batches_arrive_whole_on_a_busy_device(job, workers):
    data = samples(16)
    loader = job.prepare(DataLoader(data, 2, pin_memory=True, num_workers=workers))
    arrived = []
    for batch in loader:
        keep_busy(job.device)
        arrived.append(batch["x"])
    assert {rows.device for rows in arrived} == {job.device}
    found = torch.cat([sw.gather(rows) for rows in arrived])
    torch.testing.assert_close(found.cpu(), torch.stack([sample["x"] for sample in data]), atol=0, rtol=0)


@on_ranks(2, BUILT_IN, ["cuda"])
def test_a_steady_step_waits_for_no_stream(job):
    require_cuda(job, "CUDA's report of synchronizing calls")
    if job.size > 1 and "cuda:gloo" in torch.distributed.get_backend_config(sw.world().group):
        pytest.skip("gloo's own collectives wait on the host")
    model, opt = job.start(Net, max_grad_norm=0.05, audit=False)
    job.run(model, opt, range(2))
    batch = {name: value.to(job.device) for name, value in job.batch(model, 2).items()}
    torch.cuda.set_sync_debug_mode("error")
    model(**batch).backward()
    opt.step()
    opt.zero_grad()
    torch.cuda.set_sync_debug_mode("default")
    job.assert_weights(model, train_alone(Net, job.size, max_grad_norm=0.05))


@on_ranks(2, BUILT_IN, ["cuda"], fresh=True)
def test_the_memory_figure_is_within_5_percent_of_what_the_allocator_holds(job):
    def make():
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))

    # cuBLAS keeps a workspace for each thread from its first use on.
    job.assert_trains_as_alone(Net)
    model = job.build(make)
    opt = adamw(model)
    planned = sw.explain(model, opt, **job.options).to_dict()["memory"]["total"]
    before = torch.accelerator.memory_allocated()
    model, opt = job.prepare(model, opt)
    for _ in range(2):
        opt.zero_grad()
        model(torch.ones(2, 1024)).sum().backward()
        opt.step()
    gc.collect()
    assert torch.accelerator.memory_allocated() - before == pytest.approx(planned, rel=0.05)


@pytest.mark.slow
@on_ranks(2, ["ddp", "fsdp"], ["cuda"], timeout=200)
def test_blocks_that_are_compiled_to_triton_kernels_train(job):
    require_cuda(job, "Triton")
    pytest.importorskip("triton")
    torch._dynamo.utils.counters.clear()
    job.assert_trains_as_alone(Net, compile=True)
    assert torch._dynamo.utils.counters["frames"]["ok"]
