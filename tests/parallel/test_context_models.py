"""Models train under context parallelism as in one process, on every kind of batch."""

from functools import partial

import pytest
import torch

import shardwright as sw
from harness import on_ranks, refusal
from zoo import real
from zoo import sequences as zoo
from zoo.sequences import Pair, causal_lm, each_kind_of_batch, packed, padded, plain

FSDP = ["fsdp"]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}
MODELS = {
    "heads that the group does not divide": partial(causal_lm, heads=9, key_heads=3),
    "a window and one key head": partial(causal_lm, "Mistral", key_heads=1, sliding_window=3),
    "a soft cap": partial(causal_lm, "Gemma2", attention="eager", sliding_window=3, attn_logit_softcapping=0.5),
    "sinks and experts": partial(causal_lm, "GptOss", 6, 3, "eager", sliding_window=3, **EXPERTS),
    "one head": partial(causal_lm, heads=1, key_heads=1),
    "gpt2": real.gpt2,
    "lora": lambda: real.lora_of(causal_lm()),
}


@on_ranks(2, FSDP, ["sim"])
def test_masks_positions_and_shifted_labels_are_the_whole_sequences(job):
    Pair(job, MODELS["heads that the group does not divide"]).train(each_kind_of_batch())


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"], name=list(MODELS)[1:])
def test_other_kinds_of_attention(job, name):
    batches = [plain(), padded(), packed()]
    Pair(job, MODELS[name]).train(batches)


@pytest.mark.slow
@on_ranks(4, FSDP, ["cpu"])
def test_on_four_ranks(job):
    make = partial(causal_lm, "Mistral", heads=6, key_heads=2, sliding_window=3)
    Pair(job, make, chunked_loss=True).train([padded(), packed(), plain(9), plain(2, rows=1)])


@pytest.mark.slow
@on_ranks(4, FSDP, ["cpu"])
def test_beside_data_parallelism_and_hybrid_sharding(job):
    job.assert_trains_as_alone(real.llama, context_parallel=2, shard_size=2, accumulate=2, max_grad_norm=0.1)


@on_ranks(2, FSDP, ["cpu"])
def test_with_chunked_loss_checkpointing_token_weights_and_clipping(job):
    options = {"chunked_loss": True, "activation_checkpointing": True, "accumulate": 2, "max_grad_norm": 0.1}
    pair, batches = Pair(job, causal_lm, **options), [padded(), packed()]
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        sw.backward(pair.model(**batch).loss, weight=count)
        pair.opt.step()
        pair.opt.zero_grad()
        (pair.alone(**batch).loss * count / sum(counts)).backward()
    zoo.assert_equal(pair.opt.grad_norm, torch.nn.utils.clip_grad_norm_(pair.alone.parameters(), 0.1))
    pair.opt_alone.step()
    job.assert_weights(pair.model, pair.alone)


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"])
def test_with_the_models_own_checkpointing_turned_on_later(job):
    pair = Pair(job, partial(causal_lm, "Mixtral", **EXPERTS))
    for reentrant in (False, True):
        for model in (pair.model, pair.alone):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        pair.train([padded(), packed()])


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"])
def test_under_autocast(job):
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch).loss

    Pair(job, causal_lm, precision="bf16").train([padded(), packed()], tolerance=5e-3, loss=loss)


@on_ranks(2, FSDP, ["cpu"])
def test_plain_modules(job):
    for make in (zoo.GPT, zoo.Rotary, zoo.Tangled):
        Pair(job, make).train([plain(11), plain(12, rows=12), plain(3)])


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"])
def test_more_plain_modules(job):
    for make in (partial(zoo.GPT, zoo.CheckpointsInside), zoo.WithRouterLoss, zoo.WithDocuments, zoo.Stock):
        Pair(job, make).train([plain(11), plain(4, rows=4)])
    Pair(job, zoo.Rotary, chunked_loss=True, activation_checkpointing=True).train([plain(11)])


@on_ranks(2, FSDP, ["cpu"])
def test_a_block_that_makes_positions_or_a_mask_from_its_own_length_is_refused(job):
    """`Rotary` is the same model with both made outside, as the errors advise."""
    with refusal("blocks.0", "positions"):
        Pair(job, partial(zoo.GPT, zoo.CountsItsTokens))
    with refusal("blocks.0", "Build the mask outside the blocks"):
        Pair(job, partial(zoo.GPT, zoo.BuildsItsMask))


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"], timeout=120)
def test_a_compiled_block_is_one_graph(job):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
        job.assert_trains_as_alone(partial(real.llama, use_cache=False), context_parallel=2, compile=True)
    torch.compiler.reset()
    assert len(graphs) == 1


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"])
def test_positions_that_matter_only_in_a_long_sequence_are_refused_too(job):
    """Llama 4 numbers the tokens inside a block, and scales queries from position `floor_scale` on."""
    sizes = {"intermediate_size_mlp": 64, "num_local_experts": 2, "no_rope_layers": [1, 0], "floor_scale": 64}
    with refusal("layers.1", "floor_scale"):
        Pair(job, partial(causal_lm, "Llama4", **sizes))
