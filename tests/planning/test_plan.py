"""The plan: what it says, that it comes true, and that ranks agree on it."""

import gc
import json
import logging

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import ALL, adamw, on_ranks, refusal
from zoo import plain, real
from zoo.plain import Net


def stack(width=256, layers=8):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    model.batch = lambda generator: {"input": torch.randn(1, width, generator=generator)}
    return model


def test_explain_changes_nothing_and_says_what_would_change():
    model = plain.Captioner()
    model.vision_tower[0].half()
    plan = sw.explain(model, world_size=8, precision="bf16", engine="fsdp")
    facts = json.loads(json.dumps(plan.to_dict()))
    assert facts["registered"] == [{"path": "model.vision_tower[0]", "what": "Sequential, frozen"}]
    assert facts["cast"] == [{"path": "model.vision_tower[0]", "what": "float16 → bfloat16"}]
    assert facts["blocks"] == ["blocks.0", "blocks.1", "vision_tower.0.0", "vision_tower.0.1"]
    assert "activations are not included" in str(plan) and not torch.distributed.is_initialized()
    assert len(list(model.children())) == 3 and model.vision_tower[0][0].up.weight.dtype == torch.float16


@pytest.mark.parametrize(
    ("make", "blocks", "expected"),
    [
        (real.llama, None, ["model.layers.0", "model.layers.1"]),
        (stack, ["0", "1"], ["0", "1"]),
        (Net, [nn.LayerNorm], ["blocks.0.norm", "blocks.1.norm"]),
        (Net, ["blocks.*.up"], ["blocks.0.up", "blocks.1.up"]),
    ],
)
def test_blocks_are_found_or_named(make, blocks, expected):
    assert sw.explain(make(), blocks=blocks).to_dict()["blocks"] == expected


@on_ranks(2, ALL, fresh=True)
def test_the_memory_figure_is_within_5_percent_of_what_a_step_holds(job):
    model = job.build(lambda: stack(512))
    opt = adamw(model)
    planned = sw.explain(model, opt, **job.options).to_dict()["memory"]["total"]
    model, opt = job.prepare(model, opt)
    if job.device_type == "cuda":
        pytest.skip("cuBLAS keeps a workspace that is larger than this model")
    for step in range(2):
        opt.zero_grad()
        model(**job.batch(model, step)).sum().backward()
        opt.step()
    if job.engine == "zero1":  # its gradients are whole until they are reduced
        opt.zero_grad()
        with model.no_sync():
            model(**job.batch(model)).sum().backward()
    gc.collect()
    assert torch.accelerator.memory_allocated() == pytest.approx(planned, rel=0.05)


@on_ranks(2, env={"SIMGPU_MEMORY_MB": 20})
def test_auto_shards_what_does_not_fit_in_half_and_refuses_what_cannot_fit(job):
    def choice(model, optimizer=adamw, **options):
        return sw.explain(model, optimizer(model), **options).to_dict()

    assert choice(stack(), world_size=1)["engine"] == "single"
    assert choice(stack())["engine"] == "ddp"
    assert (plan := choice(stack(layers=16)))["engine"] == "fsdp" and "more than half" in plan["reason"]
    assert choice(stack(layers=24), lambda model: torch.optim.Adafactor(model.parameters()))["engine"] == "fairscale"
    plan = choice(stack(layers=96), lambda model: torch.optim.Adafactor(model.parameters()), world_size=8)
    assert plan["engine"] == "fsdp" and plan["fits"]  # the weights alone are more than a device holds
    sw.world()
    with job.counting() as counts, refusal("does not fit", "on 4 ranks", "offload='optimizer'"):
        job.start(lambda: stack(layers=64), adamw, engine="auto")
    assert counts["bytes_in"] < 1000


@on_ranks(3, ["fsdp"], ["cpu"])
def test_ranks_that_disagree_all_get_the_first_difference(job):
    odd = job.rank == 2
    with refusal(
        "ranks 0 and 2 built different models", "model.stem.weight is (6, 6) on rank 0 and (64, 64) on rank 2"
    ):
        job.start(plain.Wide if odd else Net)
    with refusal("ranks 0 and 2", "precision is 'auto' on rank 0 and 'bf16' on rank 2"):
        job.start(Net, precision="bf16" if odd else "auto")
    with refusal("no option 'precison'"):
        job.start(Net, **{"precison": "bf16"} if odd else {})
    model = job.build(Net)
    with refusal("nowhere"):
        job.prepare(model, weights=job.folder / "nowhere")
    job.assert_untouched(model, Net)
    job.assert_trains_as_alone(Net)


@on_ranks(2, ["ddp"])
def test_starting_weights_are_compared_in_full_and_only_those_that_differ_are_sent(job):
    def sent(change):
        model = job.build_alone(stack)
        with torch.no_grad():
            model[3].weight[17, 201] += change * job.rank
        with job.counting() as counts:
            model = job.prepare(model)
        job.assert_weights(model, job.build_alone(stack), 0)
        return counts["collective_bytes"]

    assert sent(1e-7) - sent(0) == 256 * 256 * 4


def test_a_missing_extra_gives_the_pip_line_and_import_loads_no_engine():
    from harness.programs import python

    script = """
import sys, torch, shardwright as sw
sw.prepare
print(sorted(sys.modules.keys() & {"accelerate", "deepspeed", "fairscale", "rich", "yaml", "torch.distributed.fsdp"}))
sys.modules["deepspeed"] = None
sw.prepare(torch.nn.Linear(2, 2), engine="deepspeed")
"""
    done = python("-c", script, check=False)
    assert done.stdout == "[]\n" and "pip install 'shardwright[deepspeed]'" in done.stderr


@on_ranks(2, ["single", "ddp", "fsdp", "zero3"], ["cpu"])
def test_prepare_logs_the_casts_that_explain_foresaw(job):
    model, records = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).half()), []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("shardwright").addHandler(handler)
    try:
        job.prepare(model, precision="fp32")
    finally:
        logging.getLogger("shardwright").removeHandler(handler)
    assert any("model.1  float16 → float32" in record.getMessage() for record in records) == (job.rank == 0)
