"""Exact counts of bytes, collectives and syncs on the simulated devices, beside hand-written engine code."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from harness import ALL, on_ranks, sgd
from zoo.plain import Net, Wide


def stack():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))


MODEL_BYTES = 16 * 257 * 256 * 4


@on_ranks(2, ALL, precision=["fp32", "bf16-true"])
def test_each_byte_crosses_once_in_its_final_dtype_to_the_ranks_that_keep_it(job, precision):
    job.start(Net)
    model = job.build_alone(stack)
    with job.counting() as counts:
        job.prepare(model, sgd(model), precision=precision)
    share = (1 / job.size if job.shards_weights else 1) * (1 if precision == "fp32" else 0.5)
    assert counts["bytes_in"] == pytest.approx(share * MODEL_BYTES, rel=0.01)
    assert counts["bytes_out"] < 1000


@on_ranks(2, ["fsdp"], fresh=True)
def test_fsdp_never_holds_more_than_its_shard_while_preparing(job):
    job.prepare(job.build_alone(stack))
    assert torch.accelerator.max_memory_allocated() <= 0.51 * MODEL_BYTES


class WithConstants(Wide):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(100))


def steady_step(job, model, opt, accumulate=1, steps=3):
    """The counts of the last of these steps, which must not be an audited one."""
    batch = {name: value.to(job.device) for name, value in job.batch(WithConstants()).items()}
    for _ in range(steps):
        with job.counting() as counts:
            for _ in range(accumulate):
                model(**batch).backward()
                opt.step()
                opt.zero_grad()
    return counts


@on_ranks(2, ["single", "ddp", "fsdp"])
def test_a_steady_step_adds_nothing_to_the_hand_written_one(job):
    model, opt = job.start(WithConstants)
    steady_step(job, model, opt, steps=4)
    barriers = sw.world().control.barriers
    ours = steady_step(job, model, opt)
    assert sw.world().control.barriers == barriers
    model = job.build(WithConstants).to(job.device)
    if job.engine == "ddp":
        model = nn.parallel.DistributedDataParallel(model, [job.device], broadcast_buffers=False)
    elif job.engine == "fsdp":
        for module in (*model.blocks, model):
            fully_shard(module)
    assert ours == steady_step(job, model, sgd(model))


@on_ranks(2, ["ddp"])
def test_with_the_audit_off_no_step_after_the_first_pays_for_it(job):
    model, opt = job.start(WithConstants, audit=False)
    third, barriers = steady_step(job, model, opt), sw.world().control.barriers
    assert steady_step(job, model, opt, steps=1) == third and sw.world().control.barriers == barriers


@on_ranks(2, ["zero1", "zero2", "zero3"])
def test_nor_does_it_under_deepspeed(job):
    import deepspeed

    ours = steady_step(job, *job.start(WithConstants))
    zero = {"stage": job.options["zero_stage"], "reduce_bucket_size": 1 << 17, "stage3_param_persistence_threshold": 0}
    zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 8192}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    model = job.build(WithConstants)
    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model), config={**config, "zero_optimization": zero})
    theirs = steady_step(job, engine, engine)
    assert all(ours[name] <= theirs[name] for name in ours), (ours, theirs)


@on_ranks(2, ["ddp", "zero1", "fairscale1"])
def test_engines_with_whole_gradients_reduce_once_a_step(job):
    assert steady_step(job, *job.start(WithConstants, accumulate=3), 3) == steady_step(job, *job.start(WithConstants))


@on_ranks(2, ["fsdp", "zero2"])
def test_clipping_costs_one_collective_and_no_sync(job):
    plain, clipped = (steady_step(job, *job.start(WithConstants, max_grad_norm=limit)) for limit in (None, 1.0))
    assert {name: clipped[name] - plain[name] for name in plain if clipped[name] != plain[name]} == {
        "collectives": 1,
        "collective_bytes": 4,
    }
