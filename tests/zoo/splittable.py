"""Small models for tensor parallelism, each with another way to write attention or a feed-forward layer."""

import torch
import torch.nn.functional as F
from torch import nn

from zoo.real import TEXT, _build, _with_batch, lora_of, tokens

WIDTH, VOCABULARY = 16, 52
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}


def causal(family, **settings):
    model = _build(f"{family}ForCausalLM", **{**TEXT, **HEADS, **settings})
    with torch.no_grad():
        for param in model.parameters():  # so that biases, norms and attention all matter
            param.add_(torch.randn_like(param) / 8)
    return _with_batch(model, tokens)


def tied_llama(**settings):
    return causal("Llama", tie_word_embeddings=True, attention_bias=True, mlp_bias=True, **settings)


def qwen3(**settings):
    return causal("Qwen3", head_dim=4, **settings)


def phi3():
    return causal("Phi3")


def neox():
    return causal("GPTNeoX")


def olmo2():
    return causal("Olmo2")


def gemma():
    return causal("Gemma", head_dim=4)


def gpt_oss():
    return causal("GptOss", head_dim=4, num_local_experts=2, num_experts_per_tok=1, experts_implementation="eager")


def adapted(base=tied_llama, **settings):
    import peft

    config = peft.LoraConfig(r=3, target_modules="all-linear", **{"init_lora_weights": False, **settings})
    return _with_batch(peft.get_peft_model(base(), config), tokens)


def dora():
    return lora_of(tied_llama(), use_dora=True)


class FusedAttention(nn.Module):
    """Keeps its head count and its width in attributes, and takes its heads' width from its input."""

    def __init__(self, heads=4, dropout=0.0):
        super().__init__()
        self.heads, self.width = heads, WIDTH
        self.mix, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.temperature = nn.Parameter(1 + torch.rand(heads, 1, 1))
        self.on_weights, self.on_output = nn.Dropout(dropout), nn.Dropout(dropout)

    def forward(self, x):
        samples, length, width = x.shape
        parts = self.mix(x).split(self.width, dim=2)
        q, k, v = (part.view(samples, length, self.heads, width // self.heads).transpose(1, 2) for part in parts)
        weights = self.on_weights((q @ k.mT * self.temperature).softmax(-1))
        return self.on_output(self.out((weights @ v).transpose(1, 2).reshape(samples, length, width)))


class Block(nn.Module):
    def __init__(self, between, **settings):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), FusedAttention(**settings)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 24), between(), nn.Linear(24, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        output = self.feed(x)
        output += x
        return output


class Plain(nn.Module):
    def __init__(self, between=lambda: nn.ReLU(inplace=True), **settings):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(between, **settings) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    batch = staticmethod(tokens)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class InlineBlock(nn.Module):
    """Has attention and its feed-forward layer in one forward, and every size from its input."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(24, WIDTH)

    def forward(self, x):
        samples, length, width = x.shape
        q, k, v = self.qkv(x).reshape(samples, length, 3, 4, width // 4).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape_as(x))
        gate, value = self.up(x).split(24, -1)
        return x + self.down(F.silu(gate) * value)


class Inline(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(InlineBlock() for _ in range(2))


class Encoder(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 24, 0.0, batch_first=True) for _ in range(2))
