"""The predicted peak, the choices and the advice follow context and tensor parallelism."""

import re
from dataclasses import replace

import pytest
import torch

from harness import adamw, on_ranks
from shardwright.distributed.world import world_alone
from shardwright.engines import ENGINES
from shardwright.fitting import forecast
from shardwright.options import Options
from shardwright.planning.example import Example
from shardwright.planning.planner import make_plan
from shardwright.planning.survey import survey
from zoo import sized
from zoo.real import _build

CONTEXT, TENSOR = {"context_parallel": 2}, {"tensor_parallel": 2}
LEAN = {"precision": "bf16", "chunked_loss": True, "activation_checkpointing": True}


def assert_predicted(job, make, **options):
    model, batch = make(8 if job.device_type == "cuda" else 1)
    predicted, measured = sized.predicted_and_measured(model, batch, adamw, **job.options, **options)
    assert predicted == pytest.approx(measured, rel=0.1 if job.device_type == "cuda" else 0.05)


@on_ranks(2, ["fsdp"], options=[CONTEXT, TENSOR])
def test_the_peak_is_within_a_twentieth(job, options):
    assert_predicted(job, sized.llama, **options)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], options=[CONTEXT, TENSOR])
def test_with_other_models_and_options(job, options):
    assert_predicted(job, sized.llama, **options, **LEAN)
    assert_predicted(job, sized.tied_gpt2, **options)
    assert_predicted(job, sized.lora, **options, precision="bf16")


@pytest.mark.slow
@on_ranks(4, ["fsdp"])
def test_with_both(job):
    assert_predicted(job, sized.wide_llama, **CONTEXT, **TENSOR)


def on_paper(kind, ranks, memory, settings=None, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "vocab_size": 100}
    with torch.device("meta"):
        model = _build(kind, **sizes, num_attention_heads=8, num_key_value_heads=8, **(settings or {}))
    world = replace(world_alone("cpu", ranks), memory=memory)
    plan = make_plan([survey(model, {})], [], Options(device="cpu", **options), world, ENGINES, must_fit=False)
    ids = torch.ones(1, 4096, dtype=torch.int64)
    return forecast(plan, [], Example({"input_ids": ids, "labels": ids, "use_cache": False}))


@pytest.mark.slow
def test_advice_splits_a_sequence_that_does_not_fit_unless_the_proof_would_refuse_that():
    lean = {"chunked_loss": True, "activation_checkpointing": True}
    room = int(on_paper("LlamaForCausalLM", 4, None, **lean).memory.peak * 0.8)
    advice = on_paper("LlamaForCausalLM", 4, room, **lean).forecast.advice
    context = int(re.search(r"context_parallel=(\d+)", advice)[1])
    assert not on_paper("LlamaForCausalLM", 4, room, context_parallel=context, **lean).forecast.advice

    room = int(on_paper("LlamaForCausalLM", 3, None, context_parallel=3, **lean).memory.peak * 0.8)
    advice = on_paper("LlamaForCausalLM", 3, room, context_parallel=3, **lean).forecast.advice
    ranks, context = map(int, re.search(r"engine='fsdp' on (\d+) ranks.*context_parallel=(\d+)", advice).groups())
    assert not on_paper("LlamaForCausalLM", ranks, room, context_parallel=context, **lean).forecast.advice

    settings = {"layer_types": ["full_attention", "conv", "full_attention"]}
    room = int(on_paper("Lfm2ForCausalLM", 4, None, settings, **lean).memory.peak * 0.8)
    assert "No option" in on_paper("Lfm2ForCausalLM", 4, room, settings, **lean).forecast.advice


@pytest.mark.slow
def test_a_split_sequence_needs_fewer_blocks_recomputed():
    options = {"chunked_loss": True, "activation_checkpointing": "auto", "engine": "fsdp"}
    room = int(on_paper("LlamaForCausalLM", 2, None, **options).memory.peak * 0.75)
    assert on_paper("LlamaForCausalLM", 2, room, **options).models[0].recomputed
    assert not on_paper("LlamaForCausalLM", 2, room, **options, **CONTEXT).models[0].recomputed
