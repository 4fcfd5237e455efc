"""Context and tensor parallelism: a rank's activations, what long sequences would need, and the time of a step."""

import gc
import importlib.util
import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwright as sw
from benchmarks import report
from benchmarks.contenders import optimizer, stepper
from benchmarks.models import SHAPES, Llama, seeded
from benchmarks.timing import against
from benchmarks.warm import OURS, WARM_UP, counted, timed

BY_HAND = "hand-written"
RECOMPUTED = {"all kept": False, "blocks recomputed": True}
LONG = (131072, 262144)  # tokens


def llama_config(width, inner, shared, depth, vocabulary, head_size):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": vocabulary}
    heads = {"num_attention_heads": width // head_size, "num_key_value_heads": shared // head_size}
    return {"model_type": "llama", **sizes, **heads}


def activations(depth, length):
    """The most that a forward and backward pass add to any rank's device, beside gradients."""
    from transformers import AutoConfig, AutoModelForCausalLM

    world, found = sw.world(), {}
    tokens = torch.randint(2048, (1, int(length)), generator=torch.Generator().manual_seed(0)).to(world.device)
    for label, recomputed in RECOMPUTED.items():
        config = AutoConfig.for_model(**llama_config(64, 224, 32, int(depth), 2048, head_size=8))
        model = seeded(AutoModelForCausalLM.from_config, config).train()
        options = {"context_parallel": world.size, "activation_checkpointing": recomputed, "chunked_loss": True}
        model = sw.prepare(model, engine="fsdp", **options)
        model(tokens[:, :64], labels=tokens[:, :64], use_cache=False).loss.backward()  # leaves the gradients there
        gc.collect()
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        added = torch.tensor(torch.accelerator.max_memory_allocated() - before, device=world.device)
        torch.distributed.all_reduce(added, torch.distributed.ReduceOp.MAX)
        found[label] = added.item()
        del model
    return found


def predicted(length, context, layers):
    """What `shardwright explain` says of one sequence for Llama 3 8B, on 8 GPUs of 80 GB."""
    width, inner, shared, _, vocabulary = SHAPES["8B"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama_config(width, inner, shared, layers, vocabulary, 128)))
        flags = f"--batch 1x{length} --context-parallel {context} --world-size 8 --device-memory 80 --engine fsdp"
        flags += " --precision bf16 --chunked-loss --activation-checkpointing --reshard forward --json"
        command = [sys.executable, "-m", "shardwright", "explain", folder, *flags.split()]
        plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout)
    return {"activations": plan["memory"]["activations"], "peak": plan["memory"]["peak"], "fits": plan["fits"]}


def ours(model):
    return stepper(*sw.prepare(model, optimizer(model.parameters()), tensor_parallel=2))


def by_hand(model):
    world = sw.world()
    mesh = init_device_mesh(world.device.type, (world.size // 2, 2), mesh_dim_names=("data", "tensor"))
    for layer in model.layers:
        columns = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        parallelize_module(layer, mesh["tensor"], {**columns, "o": RowwiseParallel(), "down": RowwiseParallel()})
        fully_shard(layer, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    return stepper(model, optimizer(model.parameters()))


def warm_steps(shape):
    """Each contender's step, once both have split their layers and reached the same loss."""
    world = sw.world()
    batch = torch.randint(128, (4, 32), generator=torch.Generator().manual_seed(world.rank // 2)).to(world.device)
    steps = {OURS: ours(seeded(Llama, shape)), BY_HAND: by_hand(seeded(Llama, shape))}
    for name, one in steps.items():
        for layer in one.model.layers:
            split = [part.weight.to_local().numel() * world.size == part.weight.numel() for part in (layer.o, layer.up)]
            assert all(split), f"{name} has left a layer whole"
    losses = [[one(batch).item() for _ in range(WARM_UP)][-1] for one in steps.values()]
    assert math.isclose(*losses, rel_tol=1e-3), losses
    return {name: partial(one, batch) for name, one in steps.items()}


def step(shape, rounds):
    return against(timed(warm_steps(shape), rounds), BY_HAND)


def collectives(shape):
    return counted(warm_steps(shape), "collectives")


def measure(run, ranks, tiny):
    if ranks % 2 or not importlib.util.find_spec("transformers"):
        return {}
    devices = torch.accelerator.device_count()
    scenario = "parallel.activations" if devices else "simulated parallel.activations"
    counts = [count for count in ((1, 2) if tiny else (1, 2, 4)) if count <= (devices or count)]
    meshes = [(LONG[0], 8)] if tiny else [(length, context) for length in LONG for context in (1, 8)]
    found = {
        "activations": {count: run(count, scenario, *((2, 128) if tiny else (16, 1024))) for count in counts},
        "predicted": [[*mesh, predicted(*mesh, layers=2 if tiny else 32)] for mesh in meshes],
        "step": run(ranks, "parallel.step", "small", 2 if tiny else 48),
    }
    if not (devices or tiny):  # the counts are the simulator's
        found["collectives"] = run(4, "simulated parallel.collectives", "small")
    return found


def tables(found):
    (_, whole), *split = found["activations"].items()
    shares = []
    for count, sizes in split:
        ratios = [sizes[label] / whole[label] for label in RECOMPUTED]
        verdict = report.verdict(max(ratios), 1 / int(count) + 0.1)
        shares.append((f"`context_parallel={count}`", *(f"{ratio:.2f}×" for ratio in ratios), verdict))
    forecasts = [
        (
            f"{length:,} tokens, `context_parallel={context}`",
            *(f"{plan[key] / 2**30:.1f} GiB" for key in ("activations", "peak")),
            "yes" if plan["fits"] else "no",
        )
        for length, context, plan in found["predicted"]
    ]
    times = found["step"]
    base, verdict = times[BY_HAND]["seconds"]["median"], report.verdict(times[OURS]["ratio"]["median"], 1.02)
    costs = [("steady step", report.duration(base), report.ratio(times[OURS]), verdict)]
    if counts := found.get("collectives"):
        verdict = report.verdict(counts[OURS], counts[BY_HAND])
        costs.append(("collectives of a step, on 4 ranks", counts[BY_HAND], counts[OURS], verdict))
    return "\n".join(
        [
            report.table(("a rank's activations against one rank's", *RECOMPUTED, "target"), shares),
            report.table(("predicted for 8B weights on 8 × 80 GB", "activations", "peak", "fits"), forecasts),
            report.table(("`tensor_parallel=2`", BY_HAND, OURS, "target"), costs),
        ]
    )
