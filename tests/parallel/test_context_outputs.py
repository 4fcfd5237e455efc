"""What a script reads from a model under context parallelism is whole, and what a step costs."""

import copy
import pickle
from functools import partial

import pytest
import torch

import shardwright as sw
from harness import on_ranks
from harness.oracle import sgd
from shardwright.nested import to_device
from zoo import sequences as zoo
from zoo.sequences import Pair, assert_equal, causal_lm, ids, packed, padded, plain

FSDP = ["fsdp"]


@on_ranks(2, FSDP, ["cpu"])
def test_outputs_caches_and_gradients_of_inputs_are_whole(job):
    windows = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    pair = Pair(job, partial(causal_lm, "Gemma2", 3, 1, "eager", **windows))
    seen = []
    for model in (pair.model, pair.alone):
        embeds = torch.randn(2, 11, 12, generator=torch.Generator().manual_seed(0)).requires_grad_()
        hooked = []
        model.model.layers[0].register_forward_hook(lambda *given, hooked=hooked: hooked.append(given[-1]))
        out = model(inputs_embeds=embeds, output_hidden_states=True, output_attentions=True)
        hooked[0].retain_grad()
        later = model(ids(2, 6), cache=out.cache)
        read = [out.logits, *out.hidden_states, *out.attentions, later.logits, hooked[0][:, 3:]]
        sum(each.square().mean() for each in read).backward()
        seen.append([*read, embeds.grad, hooked[0].grad + 0, *(layer.keys for layer in out.cache.layers)])
        assert {type(each) for each in (out.logits, *out.hidden_states)} == {torch.Tensor}
    assert_equal(*seen)
    pair.train([plain()], loss=lambda model, batch: model.model(batch["input_ids"]).last_hidden_state[:, -3].std())


@on_ranks(2, FSDP, ["cpu"])
def test_evaluation_generation_and_copies(job):
    pair, batch = Pair(job, causal_lm, chunked_loss=True), padded()
    model, alone = pair.model.eval(), pair.alone.eval()
    expected = alone(**batch).loss
    with torch.inference_mode():
        assert_equal(model(**batch).loss, expected)
    asked = {"inputs": ids(2, 9), "max_new_tokens": 4, "do_sample": False}
    assert_equal(model.generate(**asked), alone.generate(**asked))
    assert model.config._attn_implementation == "sdpa"
    with sw.unsharded(model):
        if job.rank == 0:  # so that any collective would hang
            for plain_model in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                assert_equal(plain_model(**batch).loss, expected)
    pair.train([batch])


@on_ranks(2, FSDP, ["cpu"])
def test_an_attention_kernel_gets_the_whole_positions_and_document_bounds(job):
    """It stands for flash attention, which takes no mask and needs a GPU."""
    transformers = pytest.importorskip("transformers")
    seen = []

    def kernel(module, query, key, value, mask, position_ids, cu_seq_lens_q=None, **_):
        seen.append((query.shape[1:3], cu_seq_lens_q))
        documents = (position_ids == 0).cumsum(-1)
        mask = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return mixed.transpose(1, 2), None

    table = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    table["by_positions"] = kernel
    try:
        pair = Pair(job, partial(causal_lm, attention="by_positions"), activation_checkpointing=True)
        bounds = torch.tensor([0, 2, 3, 5, 8, 10, 14], dtype=torch.int32)  # as long as one rank's tokens
        seen.clear()
        pair.train([{**packed((2, 1, 2, 3, 2, 4)), "cu_seq_lens_q": bounds}])
    finally:
        del table["by_positions"]
    assert seen[0][0] == (2, 14)
    assert all(torch.equal(given, bounds) for _, given in seen)


class Dropping(zoo.Block):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, x):
        self.kept = self.dropout(torch.ones_like(x))
        return super().forward(x) * self.kept


@on_ranks(2, FSDP, ["cpu", "sim"])
def test_dropout_differs_by_rank_and_step_is_recomputed_and_leaves_the_shared_stream_equal(job):
    control, weights = sw.world().control, []
    for recomputes in (False, True):
        model, opt = job.start(partial(zoo.GPT, Dropping), context_parallel=2, activation_checkpointing=recomputes)
        sw.seed(0)
        masks = []
        for _ in range(2):
            model(**plain(12)).backward()
            opt.step()
            masks += [str(block.kept.tolist()) for block in model.blocks]
        assert len({mask for theirs in control.gather("masks", masks) for mask in theirs}) == 12
        assert len(set(control.gather("draws", torch.rand(1, device=job.device).item()))) == 1
        weights.append(job.weights(model))
    assert_equal(*weights)


@on_ranks(2, FSDP, ["sim"])
def test_a_step_takes_four_collectives_a_block_and_never_waits_for_the_device(job):
    def counted(**options):
        model, opt = job.start(partial(causal_lm, "Mistral", sliding_window=16), audit=False, **options)
        batch = to_device(plain(), job.device)
        for _ in range(2):
            with job.counting() as counts:
                model(**batch).loss.backward()
                opt.step()
        return counts

    before = counted()
    split, chunked = counted(context_parallel=2), counted(context_parallel=2, chunked_loss=True)
    # One joins the last hidden states, and one the embeddings' gradient. A chunked loss adds a sum and a gradient.
    assert split["collectives"] - before["collectives"] == 2 * 4 + 2
    assert chunked["collectives"] - split["collectives"] == 2
    assert split["syncs"] == chunked["syncs"] == before["syncs"]


def activations(job, batch, **options):
    """The growth of a step's peak from a short batch to a long one, which leaves out weights and gradients."""
    sizes = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 256}
    model = job.build_alone(partial(causal_lm, **sizes))
    model, _ = job.prepare(model, sgd(model), chunked_loss=True, **options)
    peaks = []
    for given in (plain(8, rows=1), plain(8, rows=1), batch):
        torch.accelerator.reset_peak_memory_stats()
        model(**given).loss.backward()
        peaks.append(torch.accelerator.max_memory_allocated())
    return peaks[2] - peaks[1]


def assert_activations_are_divided(job):
    cases = [(plain(64, rows=8), False), (plain(64, rows=8), True), (packed((100, 92)), False)]
    whole = [activations(job, batch, activation_checkpointing=recomputes) for batch, recomputes in cases]
    for (batch, recomputes), one_rank in zip(cases, whole, strict=True):
        share = activations(job, batch, activation_checkpointing=recomputes, context_parallel=job.size) / one_rank
        assert share <= 1 / job.size + 0.1, (share, recomputes)


@pytest.mark.slow
@on_ranks(2, FSDP, ["sim"])
def test_two_ranks_each_hold_little_more_than_half_of_the_activations(job):
    assert_activations_are_divided(job)


@pytest.mark.slow
@on_ranks(4, FSDP, ["sim"])
def test_four_ranks_each_hold_little_more_than_a_quarter(job):
    assert_activations_are_divided(job)
