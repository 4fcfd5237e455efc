"""Models of Llama's shapes in plain PyTorch, so that the benchmarks need nothing else and no download."""

import torch
from torch import nn
from torch.nn import functional as F

# Width, feed-forward width, key and value width, layers, vocabulary.
SHAPES = {
    "tiny": (64, 128, 64, 2, 128),
    "tiny-gqa": (128, 256, 64, 2, 128),
    "small": (256, 704, 256, 4, 1024),
    "11M": (320, 864, 320, 5, 8000),
    "35M": (512, 1376, 512, 6, 16000),
    "110M": (768, 2048, 768, 9, 32000),
    "1B": (2048, 8192, 512, 16, 32000),
    "8B": (4096, 14336, 1024, 32, 128256),
    "70B": (8192, 28672, 1024, 80, 128256),
}


class Layer(nn.Module):
    def __init__(self, width, inner, shared):
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, size, bias=False) for size in (width, shared, shared, width))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        normed = self.before_attention(x)
        heads = (part(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for part in (self.q, self.k, self.v))
        grouped = self.k.out_features != self.q.out_features
        attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=grouped)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, shape, layers=None):
        super().__init__()
        width, inner, shared, depth, vocabulary = SHAPES[shape]
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width, inner, shared) for _ in range(layers or depth))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)

    def get_input_embeddings(self):
        """accelerate gives the embedding and the head units of their own if it finds them as in transformers."""
        return self.embedding

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(self.norm(x))[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


class Trifle(nn.Sequential):
    """Its step is so short that a library's own work shows."""

    def __init__(self):
        super().__init__(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))

    def forward(self, x):
        return super().forward(x).square().mean()


def seeded(make, *arguments):
    torch.manual_seed(0)
    return make(*arguments)


def bytes_of(model):
    return sum(weight.nbytes for weight in model.parameters())
