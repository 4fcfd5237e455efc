"""What is measured. Each scenario runs in processes of its own: `python -m benchmarks.scenarios OUT NAME ARGS`."""

import collections
import copy
import gc
import importlib
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

import shardwright as sw
from benchmarks.contenders import contenders, ours, without_our_hooks
from benchmarks.engines import require_engine
from benchmarks.models import Llama, Trifle, bytes_of, seeded
from benchmarks.scaling import scaling  # noqa: F401  (a scenario, found by name)
from benchmarks.timing import against, host_peak, in_turns, seconds, spread

STAGES = {"make_plan": "plan", "agree": "agree", "stage": "compare, cast and copy", "apply_plan": "register and place"}
STAGES |= {"_wrap": "wrap", "_rebind": "rebind"}
COUNTED_STEP = 6  # a steady one: ranks are audited on steps 1, 2, 4, 8 and so on


def tokens(rows=4, length=32):
    world = sw.world()
    return torch.randint(128, (rows, length), generator=torch.Generator().manual_seed(world.rank)).to(world.device)


def imports(rounds):
    modules = {
        "hand-written": "torch",
        "shardwright": "shardwright",
        "accelerate": "accelerate",
        "Fabric": "lightning_fabric",
    }
    timed = "from time import time; a = time(); import torch; b = time(); import {0}; {0}.{1}; print(b - a, time() - a)"
    entries = {"torch": "nn", "shardwright": "prepare", "accelerate": "Accelerator", "lightning_fabric": "Fabric"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled already

    def ratio(module):
        alone, total = map(
            float, subprocess.check_output([sys.executable, "-c", timed.format(module, entries[module])]).split()
        )
        return total / alone

    measures = {name: partial(ratio, module) for name, module in modules.items() if importlib.util.find_spec(module)}
    samples = in_turns(measures, int(rounds), warm_up=0 if rounds == "1" else 1)  # one only shows that the code runs
    return {name: {"ratio": spread(values)} for name, values in samples.items()}


def step(engine, shape, rounds):
    world, tiny = sw.world(), shape == "trifle"
    batch, length = (seeded(torch.randn, 8, 32).to(world.device), 50) if tiny else (tokens(), 2)
    steps = {
        name: setup(seeded(Trifle) if tiny else seeded(Llama, shape), engine)
        for name, setup in contenders(engine).items()
    }
    for name, one in steps.items():
        require_engine(name, one, engine)
    losses = {name: [one(batch).item() for _ in range(5)][-1] for name, one in steps.items()}
    assert all(math.isclose(loss, losses["hand-written"], rel_tol=1e-3) for loss in losses.values()), losses

    def measure(one):
        with nullcontext() if one is steps["shardwright"] else without_our_hooks():
            return seconds(partial(repeat, one), world.barrier)[0] / length

    def repeat(one):
        for _ in range(length):
            one(batch)

    return against(in_turns({name: partial(measure, one) for name, one in steps.items()}, int(rounds)), "hand-written")


def _time_stages():
    pipeline, totals = importlib.import_module("shardwright.pipeline"), collections.defaultdict(list)

    def timed(label, function, *args, **kwargs):
        duration, result = seconds(lambda: function(*args, **kwargs))
        totals[label].append(duration)
        return result

    for name, label in STAGES.items():
        setattr(pipeline, name, partial(timed, label, getattr(pipeline, name)))
    surveys = pipeline.Arguments.surveys
    pipeline.Arguments.surveys = lambda *args: timed("survey", surveys, *args)
    return totals


def prepare(shape, rounds):
    world, original, batch = sw.world(), seeded(Llama, shape), tokens(1, 16)
    stages, first_steps, losses = _time_stages(), collections.defaultdict(list), {}

    def measure(name, setup):
        model = copy.deepcopy(original)
        gc.collect()
        duration, one = seconds(lambda: setup(model, "fsdp"), world.barrier)
        if world.device.type != "sim":  # whose arithmetic takes a time that means nothing
            with nullcontext() if setup is ours else without_our_hooks():
                first, loss = seconds(lambda: one(batch), world.barrier)
            first_steps[name].append(duration + first)
            losses[name] = loss.item()
        require_engine(name, one, "fsdp")
        return duration

    setups = contenders("fsdp")
    samples = in_turns({name: partial(measure, name, setup) for name, setup in setups.items()}, int(rounds))
    assert all(math.isclose(loss, losses["hand-written"], rel_tol=1e-4) for loss in losses.values()), losses
    return {
        "weights": bytes_of(original) // 4,
        "prepare": against(samples, "hand-written"),
        "first step": against({name: values[1:] for name, values in first_steps.items()}, "hand-written"),
        "stages": {label: statistics.median(values[1:]) for label, values in stages.items()},
    }


def host(shape, name):
    """In fresh processes, since the allocator keeps what earlier work has freed."""
    setup = contenders("fsdp")[name]
    require_engine(name, setup(seeded(Llama, "tiny"), "fsdp"), "fsdp")
    model = seeded(Llama, shape)
    size = bytes_of(model)
    peak, one = host_peak(lambda: setup(model, "fsdp"))
    require_engine(name, one, "fsdp")
    return peak / size


def checkpoint(shape, rounds):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    world, folder = sw.world(), Path(sys.argv[1]).parent
    steps = {name: setup(seeded(Llama, shape), "fsdp") for name, setup in list(contenders("fsdp").items())[:2]}
    for name, one in steps.items():
        require_engine(name, one, "fsdp")
        one(tokens(1, 16))
    mine, theirs = ((one.model, one.opt) for one in steps.values())

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(*theirs), strict=True))

    def load_by_hand():
        dcp.load(loaded := state(), checkpoint_id=folder / "theirs")
        set_state_dict(*theirs, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])

    def timed(work):
        duration, pending = seconds(work, world.barrier)
        getattr(pending, "result", lambda: None)()
        return duration

    saves = {
        "hand-written": lambda: dcp.save(state(), checkpoint_id=folder / "theirs"),
        "shardwright": lambda: sw.save(folder / "ours", *mine),
        "background": lambda: sw.save(folder / "ours", *mine, background=True),
    }
    loads = {"hand-written": load_by_hand, "shardwright": lambda: sw.load(folder / "ours", *mine)}
    saved, loaded = (
        in_turns({k: partial(timed, v) for k, v in works.items()}, int(rounds)) for works in (saves, loads)
    )
    background = against(saved, "shardwright")["background"]
    del saved["background"]
    return {"save": against(saved, "hand-written"), "load": against(loaded, "hand-written"), "background": background}


def counts(shape):
    """Exact, on simulated devices."""
    import simgpu

    world, found = sw.world(), {}
    books, names = simgpu.books(), ("collectives", "syncs", "bytes_in", "bytes_out")
    for name, setup in contenders("fsdp").items():
        model, batch = seeded(Llama, shape), tokens(1, 8)
        gc.collect()
        size, copied, held = bytes_of(model), books.bytes_in, torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        barriers = world.control.barriers
        one = setup(model, "fsdp")
        found[name] = {
            "copied": (books.bytes_in - copied) / size,
            "peak": (torch.accelerator.max_memory_allocated() - held) / size,
        }
        found[name]["prepare exchanges"] = world.control.barriers - barriers
        require_engine(name, one, "fsdp")
        for _ in range(COUNTED_STEP):
            before = [getattr(books, key) for key in names]
            one(batch)
        found[name]["step"] = {key: getattr(books, key) - was for key, was in zip(names, before, strict=True)}
        if setup is ours:
            folder, barriers = Path(sys.argv[1]).parent / "counted", world.control.barriers
            sw.save(folder, one.model, one.opt)
            found[name]["save exchanges"] = world.control.barriers - barriers
            found[name]["written"] = max(file.stat().st_size for file in folder.rglob("rank-*")) / (3 * size)
            found[name]["manifest"] = (folder / "shardwright.json").stat().st_size
        del model, one
    return found


def explain(rounds):
    def measure(layers, planned):
        with torch.device("meta"):
            built, model = seconds(lambda: Llama("70B", layers))
        return seconds(lambda: str(sw.explain(model, world_size=64)))[0] if planned else built

    measures = {
        "build": partial(measure, 80, False),
        "explain": partial(measure, 80, True),
        "deeper": partial(measure, 800, True),
    }
    samples = in_turns(measures, int(rounds))
    return {"against building": against(samples, "build")["explain"], "deeper": against(samples, "explain")["deeper"]}


if __name__ == "__main__":
    out, name, *arguments = sys.argv[1:]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if name.startswith("simulated "):
        importlib.import_module("simgpu")
    module, _, function = name.split()[-1].rpartition(".")
    scenario = getattr(importlib.import_module(f"benchmarks.{module}"), function) if module else globals()[function]
    result = scenario(*arguments)
    if sw.world().is_main:
        Path(out).write_text(json.dumps(result))
