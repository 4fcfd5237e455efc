"""The detector raises no false alarm: the engines, used as their authors meant, overlap their streams and pass."""

import os

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from harness import assert_close, batches_for, run_on_ranks, sgd, train_alone
from harness.oracle import build
from zoo.plain import Net


def by_hand(model):
    optimizer = sgd(model)

    def step(batch):
        model(**batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def ddp(model, device, **settings):
    return by_hand(DistributedDataParallel(model.to(device), device_ids=[device.index], bucket_cap_mb=1e-4, **settings))


def ddp_with_bucket_views(model, device):
    return ddp(model, device, gradient_as_bucket_view=True)


def fsdp(model, device, **settings):
    for module in (*model.blocks, model):
        fully_shard(module, **settings)
    return by_hand(model)


def fsdp_with_offload(model, device):
    return fsdp(model, device, offload_policy=CPUOffloadPolicy())


def fsdp_reducing_in_fp64(model, device):
    return fsdp(model, device, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64))


def zero(model, stage):
    deepspeed = pytest.importorskip("deepspeed")
    settings = {"stage": stage, "overlap_comm": True, "reduce_bucket_size": 150}
    if stage == 3:
        settings |= {"stage3_param_persistence_threshold": 10, "stage3_prefetch_bucket_size": 150}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=sgd(model), config=config | {"zero_optimization": settings}
    )

    def step(batch):
        engine.backward(engine(**batch))
        engine.step()

    return engine, step


def zero1(model, device):
    return zero(model, 1)


def zero2(model, device):
    return zero(model, 2)


def zero3(model, device):
    return zero(model, 3)


def train(job, start):
    import simgpu

    sw.world(device="sim")  # starts the process group
    os.environ["LOCAL_RANK"] = str(job.device.index)
    alone = train_alone(Net, job.size, steps=4)
    # Copied beforehand, since a blocking copy in the loop would order everything before it.
    batches = [batches_for(alone, step, job.size)[0][job.rank] for step in range(5)]
    *steps, last = [{name: value.to(job.device) for name, value in batch.items()} for batch in batches]
    model, step = start(build(Net), job.device)
    for batch in steps:
        step(batch)
    with torch.no_grad():
        assert_close({"loss": model(**last)}, {"loss": alone(**batches[-1])})
    assert not simgpu.take_races()


@pytest.mark.parametrize(
    "start", [ddp, ddp_with_bucket_views, fsdp, fsdp_with_offload, fsdp_reducing_in_fp64, zero1, zero2, zero3]
)
def test_a_stock_engine_trains_without_a_race(start, tmp_path):
    run_on_ranks(train, 2, "ddp", "sim", tmp_path, start=start)


def train_on_streams_that_never_wait(job, start):
    import simgpu

    class Impatient(torch.Stream):
        def wait_stream(self, stream):
            pass

        wait_event = wait_stream

    simgpu.Stream = Impatient
    if start is zero2:
        pytest.importorskip("deepspeed").get_accelerator().Stream = Impatient
    with pytest.raises(RuntimeError, match="race"):
        train(job, start)
    assert simgpu.take_races()


@pytest.mark.parametrize("start", [fsdp, zero2])
def test_it_is_their_waits_that_let_them_pass(start, tmp_path):
    run_on_ranks(train_on_streams_that_never_wait, 2, "ddp", "sim", tmp_path, fresh=True, start=start)
