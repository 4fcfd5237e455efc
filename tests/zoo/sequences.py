"""Causal language models and batches for context parallelism, and a comparison of one step with one process's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from harness.oracle import loss_of, sgd
from shardwright.nested import to_device

VOCAB = 51


def causal_lm(kind="Llama", heads=4, key_heads=2, attention="sdpa", **settings):
    """Its weights are large enough for a wrong mask or position to show."""
    model = getattr(pytest.importorskip("transformers"), f"{kind}ForCausalLM")
    sizes = {"hidden_size": 4 * heads, "head_dim": 4, "intermediate_size": 24, "num_hidden_layers": 2}
    counts = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "vocab_size": VOCAB}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    chosen = {**sizes, **counts, **ids, "initializer_range": 0.2, "attn_implementation": attention, **settings}
    return model(model.config_class(**chosen))


def ids(rows, length, seed=0):
    return torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(100 * seed + length))


def plain(length=11, rows=2, seed=0):
    return dict.fromkeys(("input_ids", "labels"), ids(rows, length, seed))


def padded(length=11):
    """One rank's tokens of each row are all padding."""
    tokens, mask = ids(2, length), torch.ones(2, length, dtype=torch.int64)
    mask[0, : length // 2 + 1] = mask[1, length // 2 - 1 :] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[0, length // 2 + 1] = -100  # which padding would predict
    return {"input_ids": tokens, "labels": labels, "attention_mask": mask}


def packed(lengths=(3, 7, 4)):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {**plain(sum(lengths), rows=1), "position_ids": positions, "use_cache": False}


def with_square_mask(length=10):
    mask = torch.rand(2, 1, length, length, generator=torch.Generator().manual_seed(0)) < 0.6
    mask = mask.tril() | torch.eye(length, dtype=torch.bool)
    return {**plain(length), "attention_mask": torch.zeros(mask.shape).masked_fill(~mask, -1e9)}


def each_kind_of_batch():
    """With lengths that equal the head size and the width, and one that is shorter than the group."""
    return [plain(11), padded(), packed(), with_square_mask(), plain(4, rows=4), plain(16), plain(3), plain(2)]


class Pair:
    """A prepared model and the oracle's, which take the same steps."""

    def __init__(self, job, make, **options):
        self.job, self.alone = job, job.build_alone(make)
        self.opt_alone = sgd(self.alone, lr=0.05)
        model = job.build_alone(make)
        self.model, self.opt = job.prepare(model, sgd(model, lr=0.05), **{"context_parallel": job.size, **options})
        self.is_split, self.sizes = False, {}
        for each in (self.model, self.alone):
            layers = [inner for name, inner in each.named_modules() if ".1." in name and hasattr(inner, "weight")]
            for layer in layers:
                layer.register_forward_pre_hook(partial(_note_size, self.sizes, each is self.alone))

    def step(self, batch, loss=lambda model, batch: loss_of(model(**batch)), tolerance=1e-5):
        self.sizes.clear()
        got, expected = loss(self.model, to_device(batch, self.job.device)), loss(self.alone, batch)
        assert_equal(got, expected, tolerance)
        self.is_split |= self.sizes[False] < self.sizes[True]
        for value, opt in ((got, self.opt), (expected, self.opt_alone)):
            value.backward()
            opt.step()
            opt.zero_grad()

    def train(self, batches, tolerance=1e-5, **settings):
        for batch in batches:
            self.step(batch, tolerance=tolerance, **settings)
        assert self.is_split, "a layer of the second block got all tokens"
        self.job.assert_weights(self.model, self.alone, tolerance)


def _note_size(sizes, is_alone, _layer, args):
    sizes.setdefault(is_alone, args[0].numel())


def assert_equal(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, check_device=False)


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1)


def angles_for(length, device):
    return torch.arange(length, device=device)[:, None] * torch.tensor([1.0, 0.3]).to(device)


class Block(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 20), nn.GELU(), nn.Linear(20, width))

    def attend(self, x, angles=None, mask=None):
        q, k, v = self.qkv(self.norm(x)).view(*x.shape[:2], 3, -1, 4).permute(2, 0, 3, 1, 4)
        if angles is not None:
            q, k = rotate(q, angles), rotate(k, angles)
        mixed = scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))

    def forward(self, x, angles=None, mask=None):
        x = x + self.attend(x, angles, mask)
        return x + self.mlp(x)


class GPT(nn.Module):
    """Learned positions, and blocks in a Sequential."""

    def __init__(self, block=Block):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, 12), nn.Embedding(32, 12)
        self.blocks = nn.Sequential(block(), block(), block())
        self.norm, self.head = nn.LayerNorm(12), nn.Linear(12, VOCAB)

    def run_blocks(self, x):
        return self.blocks(x + self.positions(torch.arange(x.shape[1], device=x.device)))

    def encode(self, input_ids):
        return self.norm(self.run_blocks(self.tokens(input_ids)))

    def forward(self, input_ids, labels):
        return F.cross_entropy(self.head(self.encode(input_ids))[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Rotary(GPT):
    """Rotary angles and a learned bias for each head, both made outside the blocks."""

    def __init__(self, block=Block):
        super().__init__(block)
        self.slopes = nn.Parameter(torch.rand(3, 1, 1))
        del self.positions

    def run_blocks(self, x):
        at = torch.arange(x.shape[1], device=x.device)
        bias = (self.slopes * (at - at[:, None])).masked_fill(at > at[:, None], -torch.inf)
        for block in self.blocks:
            x = block(x, angles_for(len(at), x.device), bias)
        return x


class Tangled(GPT):
    """Between its blocks it adds the embeddings, mixes tokens, edits in place and checkpoints, in both ways."""

    def run_blocks(self, x):
        first = x
        x = checkpoint(self.blocks[0], x, use_reentrant=True)
        x = checkpoint(self.blocks[1], 0.5 * x + first * first.mean((1, 2), keepdim=True), use_reentrant=False)
        x += x.roll(1, 1)
        x[:, 0] = 1.0
        return self.blocks[2](x)


class CheckpointsInside(Block):
    def forward(self, x):
        x = x + checkpoint(self.attend, x, use_reentrant=False)
        return x + self.mlp(x + checkpoint(self.attend, x, use_reentrant=True))


class Routed(Block):
    def forward(self, x):
        x = super().forward(x)
        return x, x.flatten(0, 1)[:, :5]


class WithRouterLoss(GPT):
    """Each block also returns scores, with the batch and the tokens in one dimension."""

    def __init__(self):
        super().__init__(Routed)

    def run_blocks(self, x):
        for block in self.blocks:
            x, scores = block(x)
            x = x * (1 + scores.softmax(-1).cumsum(0)[::2].square().mean() / len(scores))
        return x


class MasksDocuments(Block):
    def forward(self, x, documents):
        return super().forward(x, mask=(documents[:, :, None] == documents[:, None, :]).tril()[:, None])


class WithDocuments(GPT):
    def __init__(self):
        super().__init__(MasksDocuments)

    def run_blocks(self, x):
        documents = (torch.arange(x.shape[1], device=x.device) // 4).expand(len(x), -1)
        for block in self.blocks:
            x = block(x, documents)
        return x


class Stock(GPT):
    """torch's own layers, with the tokens in the first dimension and both of their masks."""

    def __init__(self):
        super().__init__(lambda: nn.TransformerEncoderLayer(12, 3, 20, dropout=0.0))

    def run_blocks(self, x):
        at = torch.arange(x.shape[1], device=x.device)
        x, padding = (x + self.positions(at)).transpose(0, 1), (at % 5 == 3).expand(len(x), -1)
        x = self.blocks[0](x, at > at[:, None], is_causal=True)
        x = self.blocks[1](x, at > at[:, None], padding)
        return self.blocks[2](x, src_key_padding_mask=padding).transpose(0, 1)


class CountsItsTokens(Block):
    def forward(self, x):
        return super().forward(x, angles_for(x.shape[1], x.device))


class BuildsItsMask(Block):
    def forward(self, x):
        return super().forward(x, mask=torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril())
