"""What leaves a split block beside its output is whole, or the backward pass refuses it."""

from collections import UserDict
from functools import partial

import pytest

from harness import on_ranks, refusal
from shardwright._compat.train_mode import turn_off_dropout
from zoo import sequences as zoo
from zoo.sequences import Pair, assert_equal, causal_lm, padded, plain

FSDP = ["fsdp"]


def add_hooks(model):
    """They reduce, keep, replace and edit what they get."""
    kept, (first, second, third) = [], model.blocks

    def edit(_layer, _args, output):
        output[:, 2] *= 2

    def keep(_layer, _args, output):
        output.retain_grad()
        kept.append(output)

    first.out.register_forward_hook(lambda _, args, output: kept.append((output * args[0]).square().mean()))
    first.mlp.register_forward_pre_hook(lambda _, args: args[0] - args[0].mean(1, keepdim=True))
    second.qkv.register_forward_pre_hook(lambda _, args, kwargs: kept.append(args[0][:, -1]), with_kwargs=True)
    second.mlp.register_forward_hook(lambda _, args, output: output.cumsum(1) / 4 + args[0])
    third.out.register_forward_hook(edit)
    third.mlp[1].register_forward_hook(keep)
    return kept


@on_ranks(2, FSDP, ["cpu"])
def test_hooks_inside_a_block_see_all_tokens(job):
    for recomputes in (False, True):
        pair = Pair(job, zoo.GPT, activation_checkpointing=recomputes)
        kept, last = {model: add_hooks(model) for model in (pair.model, pair.alone)}, []

        def loss(model, batch, kept=kept, last=last):
            kept[model].clear()
            value = model(**batch)
            last.append(kept[model][-1])
            return value + sum(each.square().mean() for each in kept[model])

        for batch in (plain(11), plain(4), plain(24)):
            pair.step(batch, loss)
            assert_equal(last[-2].grad + 0, last[-1].grad)
        job.assert_weights(pair.model, pair.alone, 1e-5)


@on_ranks(2, FSDP, ["cpu"])
def test_hooks_on_attention_and_on_a_norm_of_heads(job):
    pair, kept = Pair(job, partial(causal_lm, "Gemma3"), chunked_loss=True), []
    for model in (pair.model, pair.alone):
        attention = model.model.layers[0].self_attn
        attention.register_forward_hook(lambda _, args, output: kept.append(output[0]))
        attention.q_norm.register_forward_hook(lambda _, args, output: kept.append(output[:, :, 1:]))

    def loss(model, batch):
        kept.clear()
        return model(**batch).loss + sum(each.sin().mean() for each in kept)

    for batch in (plain(), plain(16)):
        pair.step(batch, loss)
    job.assert_weights(pair.model, pair.alone, 1e-5)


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
    def __init__(self):
        super().__init__(Remembers)

    def run_blocks(self, x):
        earlier = UserDict()
        for block in self.blocks:
            x = block(x, earlier)
        return x + earlier[0].flip(1)


@on_ranks(2, FSDP, ["cpu"])
def test_blocks_fill_a_table_for_later_ones(job):
    Pair(job, WithTable).train([plain(), plain(4)])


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
