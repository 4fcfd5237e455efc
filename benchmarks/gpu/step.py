"""Times a real training step against hand-written code on the same engine."""

import gc
import itertools
from contextlib import nullcontext
from functools import partial

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from benchmarks.contenders import mesh, shard, stepper, without_our_hooks
from benchmarks.engines import require_engine
from benchmarks.gpu.results import STEP_TARGET, judged
from benchmarks.models import SHAPES, Llama, seeded
from benchmarks.timing import in_turns, seconds

STEPS = 3  # in a sample, so that the host runs ahead of the device as it does in training


def build(shape, precision):
    with sw.world().device:
        model = seeded(Llama, shape)
    return model.to(torch.bfloat16) if precision == "bf16-true" else model


def adamw(model, shape):
    """At this rate the loss falls smoothly at every width, so that two runs can be compared."""
    return torch.optim.AdamW(model.parameters(), lr=0.2 / SHAPES[shape][0])


def ours(shape, engine, precision):
    model = build(shape, precision)
    return stepper(*sw.prepare(model, adamw(model, shape), engine=engine, precision=precision))


def by_hand(shape, engine, precision):
    model, device, mixed = build(shape, precision), sw.world().device, precision == "bf16"
    if engine == "fsdp":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed else MixedPrecisionPolicy()
        shard(model, mesh(), mp_policy=policy)
    elif mixed:
        model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
    if engine == "ddp":
        model = DistributedDataParallel(model, [device.index], gradient_as_bucket_view=True)
    return stepper(model, adamw(model, shape))


def require_same_training(losses):
    """The two may round differently, so they must agree to within a tenth of what training has changed."""
    mine, theirs = losses["shardwright"], losses["hand-written"]
    moved = max(abs(loss - theirs[0]) for loss in theirs)
    if not all(abs(a - b) < moved / 10 for a, b in zip(mine, theirs, strict=True)):
        raise AssertionError(f"the contenders do not train alike, so their figures would be false: {losses}")


def compare(shape, engine, precision, tiny):
    world, size = sw.world(), (2, 8) if tiny else (4, 1024)
    batch = torch.randint(SHAPES[shape][-1], size, generator=torch.Generator().manual_seed(world.rank)).to(world.device)
    # Ours comes first, and starts the process group.
    steps = {"shardwright": ours(shape, engine, precision), "hand-written": by_hand(shape, engine, precision)}

    def run(name, count):
        with nullcontext() if name == "shardwright" else without_our_hooks():
            return seconds(lambda: [steps[name](batch).detach() for _ in range(count)], world.barrier)

    losses = {}
    for name, step in steps.items():
        require_engine(name, step, engine)
        losses[name] = [loss.item() for loss in run(name, 4)[1]]
    require_same_training(losses)
    measures = {name: partial(lambda name: run(name, STEPS)[0] / STEPS, name) for name in steps}
    samples = in_turns(measures, 1 if tiny else 15, warm_up=0 if tiny else 1)
    facts = {"shape": shape, "engine": engine, "precision": precision, "ranks": world.size, "tokens": batch.numel()}
    return {**facts, "losses": losses, **judged(samples, "hand-written", STEP_TARGET)}


def steps(engine, shapes, tiny):
    """Yields a row for each shape and precision."""
    for shape, precision in itertools.product(shapes, ("bf16-true", "bf16")):
        yield compare(shape, engine, precision, tiny)
        gc.collect()
        torch.accelerator.empty_cache()
