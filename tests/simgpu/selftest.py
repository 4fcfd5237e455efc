"""Shows that PyTorch's own engines train on the simulated devices, and that misplacement raises.

PYTHONPATH=tests torchrun --standalone --nproc-per-node 2 -m simgpu.selftest
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import simgpu

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("sim", int(os.environ["LOCAL_RANK"]))
INPUTS = torch.randn(4 * WORLD, 3, 4, 4, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.LayerNorm(36), nn.Linear(36, 5))


def outputs_after_training(model, device, batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(3):
        model(batch.to(device)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(INPUTS.to(device)).float().cpu()


def engines_match_one_process():
    expected = outputs_after_training(network(), "cpu", INPUTS)
    bf16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    engines = {
        "ddp": (lambda m: DistributedDataParallel(m.to(DEVICE), device_ids=[DEVICE.index]), 1e-5),
        "fsdp2": (fully_shard, 1e-5),
        "fsdp2 bf16": (lambda m: fully_shard(m, mp_policy=bf16), 5e-2),
        "fsdp1": (lambda m: FullyShardedDataParallel(m, device_id=DEVICE, use_orig_params=True), 1e-5),
    }
    for name, (wrap, tolerance) in engines.items():
        found = outputs_after_training(wrap(network()), DEVICE, INPUTS.chunk(WORLD)[RANK])
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


def raises(text, action):
    try:
        action()
    except (RuntimeError, ValueError) as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error about {text!r}")


def misplacement_raises():
    here, other = torch.ones(2, 2, device=DEVICE), f"sim:{(DEVICE.index + 1) % simgpu.device_count()}"
    raises("same device", lambda: here @ torch.ones(2, 2))
    raises("same device", lambda: here + torch.ones(2, 2, device=other))
    raises("device_ids", lambda: DistributedDataParallel(network(), device_ids=[DEVICE.index]))
    raises("No backend type", lambda: dist.all_reduce(torch.ones(1)))
    raises("Duplicate GPU", lambda: dist.all_reduce(torch.ones(1, device="sim:0"), group=dist.new_group()))
    raises("out of memory", lambda: torch.empty(2**40, device=DEVICE))


def counters_count():
    moved, held = simgpu.books().bytes_in, simgpu.memory_allocated()
    tensor = torch.ones(1000).to(DEVICE) * 2
    assert simgpu.books().bytes_in - moved == tensor.nbytes
    assert simgpu.memory_allocated() - held == tensor.nbytes


def mixed_precision_works():
    model, scaler = network().to(DEVICE), torch.amp.GradScaler("sim", init_scale=2.0**40)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with torch.autocast("sim", torch.float16):
        output = model(INPUTS.to(DEVICE))
    assert output.dtype == torch.float16
    scaler.scale(output.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39


torch.accelerator.set_device_index(DEVICE.index)
dist.init_process_group(dist.get_default_backend_for_device(DEVICE))
for check in (counters_count, engines_match_one_process, misplacement_raises, mixed_precision_works):
    check()
    if RANK == 0:
        print("ok", check.__name__)
dist.destroy_process_group()
