"""What FSDP makes of spare memory while it accumulates: ours, default `fully_shard`, and that tuned by hand."""

import math
from functools import partial

import torch

import shardwright as sw
from benchmarks import report
from benchmarks.contenders import mesh, optimizer, shard
from benchmarks.engines import require_engine
from benchmarks.models import Llama, seeded
from benchmarks.timing import against
from benchmarks.warm import OURS, WARM_UP, counted, timed

MICRO_BATCHES = 4
DEFAULT, TUNED = "default", "tuned by hand"


def ours(model, batch):
    """The plan has to find the room by itself."""
    model, opt = sw.prepare(
        model, optimizer(model.parameters()), engine="fsdp", accumulate=MICRO_BATCHES, example=batch
    )

    def step(batches):
        for each in batches:
            loss = model(each)
            loss.backward()
            opt.step()
            opt.zero_grad()
        return loss

    step.model = model
    return step


def by_hand(model, _batch, tuned):
    model = shard(model, mesh())
    opt = optimizer(model.parameters())
    if tuned:
        model.set_reshard_after_forward(False)

    def step(batches):
        for each in batches:
            if tuned:
                model.set_requires_gradient_sync(each is batches[-1])
                model.set_reshard_after_backward(each is batches[-1])
            loss = model(each)
            (loss / len(batches)).backward()
        opt.step()
        opt.zero_grad()
        return loss

    step.model = model
    return step


def warm_steps(shape):
    """Each contender's step, once all have shown their engine and reached the same loss."""
    world = sw.world()
    generator = torch.Generator().manual_seed(world.rank)
    batches = list(torch.randint(128, (MICRO_BATCHES, 4, 32), generator=generator).to(world.device))
    setups = {OURS: ours, DEFAULT: partial(by_hand, tuned=False), TUNED: partial(by_hand, tuned=True)}
    steps = {name: setup(seeded(Llama, shape), batches[0]) for name, setup in setups.items()}
    for name, one in steps.items():
        require_engine(name, one, "fsdp")
    losses = {name: [one(batches).item() for _ in range(WARM_UP)][-1] for name, one in steps.items()}
    assert all(math.isclose(loss, losses[DEFAULT], rel_tol=1e-3) for loss in losses.values()), losses
    return {name: partial(one, batches) for name, one in steps.items()}


def step(shape, rounds):
    samples = timed(warm_steps(shape), rounds)
    return {baseline: against(samples, baseline) for baseline in (DEFAULT, TUNED)}


def counts(shape):
    """The bytes that one step's collectives deliver to a rank."""
    return counted(warm_steps(shape), "collective_bytes")


def measure(run, ranks, tiny):
    if ranks == 1:
        return {}
    found = {"step": run(ranks, "room.step", *(("tiny", 2) if tiny else ("small", 30)))}
    if not torch.accelerator.device_count():  # the counts are the simulator's
        found["bytes"] = run(ranks, "simulated room.counts", "tiny")
    return found


def tables(found):
    rows = []
    if sent := found.get("bytes"):
        tuned, mine = (sent[name] / sent[DEFAULT] for name in (TUNED, OURS))
        rows.append(
            ("collective bytes against the default", f"{tuned:.2f}×", f"{mine:.2f}×", report.verdict(mine, 0.2))
        )
    for label, baseline, target in (("the default", DEFAULT, 0.8), ("code tuned by hand", TUNED, 1.02)):
        times = found["step"][baseline]
        row = f"step time against {label}, {report.duration(times[baseline]['seconds']['median'])}"
        verdict = report.verdict(times[OURS]["ratio"]["median"], target)
        rows.append((row, report.ratio(times[TUNED]), report.ratio(times[OURS]), verdict))
    return report.table((f"FSDP with room, `accumulate={MICRO_BATCHES}`", TUNED, OURS, "target"), rows)
