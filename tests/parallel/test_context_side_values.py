"""What leaves a split block beside its output is whole, or the backward pass refuses it."""

from collections import UserDict
from functools import partial

import pytest

from harness import on_ranks, refusal
from shardwright._compat.train_mode import turn_off_dropout
from zoo import sequences as zoo
from zoo.sequences import Pair, causal_lm, padded, plain

FSDP = ["fsdp"]


def double_a_token(_layer, _args, output):
    output[:, 2] *= 2


def centre(_layer, args):
    return args[0] - args[0].mean(1, keepdim=True)


@on_ranks(2, FSDP, ["cpu"])
def test_a_late_hook_inside_a_block_may_look_on_one_rank_and_one_on_the_block_may_edit(job):
    pair, lengths = Pair(job, zoo.GPT, activation_checkpointing=True), set()
    if job.rank == 0:
        pair.model.blocks[0].mlp.register_forward_hook(lambda _, args, output: lengths.add(len(output[0].tolist())))
    for model in (pair.model, pair.alone):
        model.blocks[1].register_forward_pre_hook(centre)
    pair.train([plain(12)])
    assert lengths == ({6} if job.rank == 0 else set())


@on_ranks(2, FSDP, ["cpu"])
def test_a_late_hook_inside_a_block_neither_edits_nor_feeds_the_loss(job):
    for register, hook in (("register_forward_hook", double_a_token), ("register_forward_pre_hook", centre)):
        model = Pair(job, zoo.GPT).model
        getattr(model.blocks[1].mlp, register)(hook)
        with refusal("changes a tensor", "Register it before prepare(), or on the block itself"):
            model(**plain())
    model, kept = Pair(job, zoo.GPT).model, []
    model.blocks[1].mlp.register_forward_hook(lambda _, args, output: kept.append(output.square().mean()))
    with refusal("one rank's tokens"):
        (model(**plain()) + kept[0]).backward()


@on_ranks(2, FSDP, ["cpu"])
def test_an_early_hook_that_edits_each_token_by_itself_is_proved(job):
    def steered():
        model = zoo.GPT()
        model.blocks[1].mlp.register_forward_hook(lambda _, args, output: output.tanh() + 1)
        return model

    Pair(job, steered).train([plain()])


class Keeps(zoo.Block):
    def forward(self, x):
        self.penalty, self.decay = self.qkv(x).square().mean(), self.out.weight.square().sum()
        return super().forward(x)


def with_frozen_embeddings():
    model = zoo.GPT(Keeps)
    model.tokens.requires_grad_(False)
    model.positions.requires_grad_(False)
    return model


@on_ranks(2, FSDP, ["cpu"])
def test_a_loss_of_one_ranks_tokens_is_refused_and_one_of_weights_is_not(job):
    pair = Pair(job, with_frozen_embeddings)
    pair.train([plain()], loss=lambda model, batch: model(**batch) + model.blocks[1].decay)
    for block in pair.model.blocks:
        with refusal("a block (Keeps)", "one rank's tokens", "forward hook"):
            (pair.model(**plain()) + block.penalty).backward()
    pair.train([plain()])


class Remembers(zoo.Block):
    def forward(self, x, earlier):
        x = super().forward(x + sum(earlier.values()) / 4)
        earlier[len(earlier)] = x.tanh()
        return x


class WithTable(zoo.GPT):
    def __init__(self, table):
        super().__init__(Remembers)
        self.table = table

    def run_blocks(self, x):
        earlier = self.table()
        for block in self.blocks:
            x = block(x, earlier)
        return x + earlier[0].flip(1)


@on_ranks(2, FSDP, ["cpu"])
def test_blocks_fill_a_table_for_later_ones(job):
    for table in (UserDict, dict):
        Pair(job, partial(WithTable, table)).train([plain(), plain(4)])


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"])
def test_layers_share_keys_and_values(job):
    def make():
        transformers = pytest.importorskip("transformers")
        if not hasattr(transformers, "Gemma4ForCausalLM"):
            pytest.skip("this release has no Gemma 4")
        layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        sizes = {"global_head_dim": 8, "vocab_size_per_layer_input": zoo.VOCAB, "hidden_size_per_layer_input": 4}
        return causal_lm("Gemma4", num_kv_shared_layers=2, sliding_window=4, **layers, **sizes)

    for recomputes in (False, True):
        Pair(job, make, activation_checkpointing=recomputes).train([plain(), padded()])


@on_ranks(2, FSDP, ["cpu"])
def test_backward_goes_through_the_cache_of_an_earlier_call(job):
    def loss(model, batch):
        prompt, answer = batch["input_ids"].split([9, 5], 1)
        return model(answer, cache=model(prompt, use_cache=True).cache, labels=answer).loss

    for size in (1, 2):
        pair = Pair(job, causal_lm, context_parallel=size)
        for seed in range(2):
            pair.step(plain(14, seed=seed), loss)
        job.assert_weights(pair.model, pair.alone, 1e-5)


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"], fresh=True)
def test_attention_is_split_where_check_has_turned_dropout_off(job):
    turn_off_dropout()
    Pair(job, zoo.GPT).train([plain()])
    pair = Pair(job, zoo.Stock)
    for model in (pair.model, pair.alone):
        model.blocks[0].self_attn.dropout = 0.5
    pair.train([plain()])
