"""How the time of `prepare` grows with the number of tensors. They are tiny, so that only the work for each shows."""

import gc
import importlib.util
import statistics
import time

import torch
from torch import nn

import shardwright as sw

ENGINES = {
    **{name: {"engine": name} for name in ("single", "ddp", "fsdp")},
    **{f"zero{stage}": {"engine": "deepspeed", "zero_stage": stage} for stage in (1, 2, 3)},
    **{f"fairscale{stage}": {"engine": "fairscale", "zero_stage": stage} for stage in (1, 2)},
}
TENSORS_IN_A_BLOCK = 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(TENSORS_IN_A_BLOCK // 2)))


def model_of(tensors):
    return nn.Sequential(*(Block() for _ in range(tensors // TENSORS_IN_A_BLOCK)))


def cpu_seconds(engine, tensors):
    """The processor time of one `prepare`, with the garbage collections that it causes."""
    model = model_of(tensors)
    opt = torch.optim.AdamW(model.parameters())
    gc.collect()
    start = time.process_time()
    sw.prepare(model, opt, **ENGINES[engine])
    return time.process_time() - start


def installed(engine):
    package = ENGINES[engine]["engine"]
    return package not in ("deepspeed", "fairscale") or importlib.util.find_spec(package) is not None


def scaling(tensors, rounds):
    """For each engine: the median of `rounds` runs with this many tensors, and one run with ten times as many."""
    few, results = int(tensors), {}
    for engine in filter(installed, ENGINES):
        cpu_seconds(engine, TENSORS_IN_A_BLOCK)  # imports
        gc.collect()
        gc.freeze()  # or the larger model alone would pay for a scan of the libraries' objects
        small = statistics.median(cpu_seconds(engine, few) for _ in range(int(rounds)))
        results[engine] = {"few": small, "many": cpu_seconds(engine, 10 * few)}
    return {"tensors": few, "engines": results}
