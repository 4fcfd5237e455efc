"""Times one rank's share of an 8-rank FSDP plan, from the host to one device, against the pinned copy bandwidth."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.models import SHAPES, Llama
from benchmarks.report import duration, machine, ratio, table, verdict
from benchmarks.timing import against, in_turns, seconds
from shardwright import Options
from shardwright.engines import ENGINES
from shardwright.normalization.place import stage
from shardwright.planning.planner import make_plan
from shardwright.planning.survey import survey
from shardwright.runtime.world import world_alone

RANKS, TARGET = 8, 1.25


def measure(shape, stored, rounds):
    with torch.device("meta"):
        model = Llama(shape).to(stored)
    model.to_empty(device="cpu")
    for weight in model.parameters():  # the other ranks' rows are never touched, and take no memory
        weight.detach()[: -(-len(weight) // RANKS)].fill_(0.5)
    here = world_alone("auto", RANKS)
    plan = make_plan([survey(model, {})], [], Options(engine="fsdp", precision="bf16-true"), here, ENGINES, False)
    parts = stage(plan.models[0], plan, here).values()
    assert all(part.device == here.device and part.eq(0.5).all() for part in parts), "the copy is wrong"
    size = sum(part.nbytes for part in parts)
    del parts
    pinned = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(pinned, device=here.device, pin_memory=False)

    def by_hand():
        return [weight.detach().chunk(RANKS)[0].to(here.device, torch.bfloat16) for weight in model.parameters()]

    works = {"limit": lambda: target.copy_(pinned, non_blocking=True), "plain .to()": by_hand}
    works["shardwright"] = lambda: stage(plan.models[0], plan, here)
    return {
        "bytes": size,
        **against(in_turns({k: lambda v=v: seconds(v)[0] for k, v in works.items()}, rounds), "limit"),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.placement", description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["1B", "8B"], choices=SHAPES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks/placement.json"))
    flags = parser.parse_args(arguments)
    if not torch.accelerator.is_available():
        parser.error("torch finds no accelerator")
    dtypes = {"bf16": torch.bfloat16, "fp32 → bf16": torch.float32}
    results = {
        f"{shape}, {name}": measure(shape, dtype, flags.rounds)
        for shape in flags.shapes
        for name, dtype in dtypes.items()
    }
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    flags.out.write_text(json.dumps({"machine": machine(), "placement": results}, indent=1))
    rows = [
        (
            name,
            duration(v["limit"]["seconds"]["median"]),
            ratio(v["plain .to()"]),
            ratio(v["shardwright"]),
            verdict(v["shardwright"]["ratio"]["median"], TARGET),
        )
        for name, v in results.items()
    ]
    print(table(("model", "limit", "plain .to()", "shardwright", "target"), rows))


if __name__ == "__main__":
    main()
