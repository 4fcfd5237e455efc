"""The proof under tensor parallelism, and the memory that it takes."""

import pytest
import torch

from harness import on_ranks, refusal, sgd
from shardwright import pipeline
from shardwright.transforms import proof
from zoo import mixing
from zoo.real import _build


def hooked():
    """A hook, which planning does not run, mixes the features of a column layer."""
    model = mixing.Language()
    model.blocks[2].attention.out.register_forward_pre_hook(lambda _, args: (args[0] - args[0].mean(-1, keepdim=True),))
    return model


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_pair_that_differs_when_split_is_refused_by_its_path(job):
    model = job.build(hooked)
    with refusal("tensor_parallel=2", "model.blocks.2.attention", "leave tensor_parallel out"):
        job.prepare(model, sgd(model), tensor_parallel=2)
    job.assert_untouched(model, hooked)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"])
def test_with_both_options_the_refusal_names_the_one_at_fault(job):
    both = {"context_parallel": 2, "tensor_parallel": 2}
    with refusal("context_parallel=2 cannot split model.blocks.2.mixer"):
        job.prepare(mixing.Language(mixing.Pooling), **both)
    with refusal("tensor_parallel=2 cannot split model.blocks.2.attention"):
        job.prepare(hooked(), **both)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], option=["context_parallel", "tensor_parallel"])
def test_a_rank_needs_less_than_one_block(job, option):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
    with torch.device("meta"):
        model = _build("LlamaForCausalLM", **sizes, vocab_size=32000)
    options, world = pipeline.start({**job.options, option: 2}, {})
    surveys = pipeline.Arguments([model], "prepare").surveys(options)
    plan = pipeline.make_plan(surveys, [], options, world, pipeline.ENGINES, must_fit=False)
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    proof.prove_splits(plan, None)
    block = sum(param.numel() * param.element_size() for param in model.model.layers[0].parameters())
    assert 0 < torch.accelerator.max_memory_allocated() - before < block
