"""Language models whose blocks mix tokens in ways that a split sequence keeps, and in ways that it does not."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, VOCABULARY = 16, 50


class Attention(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(width, 3 * width), nn.Linear(width, width), dropout

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, -1, 4)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(query, key, value).transpose(1, 2).flatten(2))

    def attend(self, *tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=True, dropout_p=self.dropout * self.training)


class Softmax(Attention):
    def attend(self, query, key, value):
        return (query @ key.mT).softmax(-1) @ value


class Narrow(Attention):
    """Its kernel takes 16 bits."""

    def attend(self, *tensors):
        return super().attend(*(each.bfloat16() for each in tensors)).to(tensors[0].dtype)


class OwnPositions(Attention):
    def forward(self, x):
        return super().forward(x + torch.arange(x.shape[1], device=x.device).sin()[:, None])


class Window(Attention):
    """Builds its mask only for a sequence that is longer than the window."""

    def __init__(self):
        super().__init__()
        self.window = 64

    def attend(self, query, key, value):
        length = query.shape[-2]
        if length <= self.window:
            return super().attend(query, key, value)
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - self.window)
        return F.scaled_dot_product_attention(query, key, value, mask)


class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=2, groups=WIDTH)

    def forward(self, x):
        return super().forward(x.mT)[..., : x.shape[1]].mT


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


class Tokenwise(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class LongerScaled(Tokenwise):
    """Its threshold is no attribute."""

    def forward(self, x):
        return super().forward(x) * max(1, x.shape[1] / 32)


class KeepsLoss(Tokenwise):
    def forward(self, x):
        self.penalty = x.square().cumsum(1).mean()
        return super().forward(x)


class Pooling(Tokenwise):
    def forward(self, x):
        return super().forward(x) * x.mean(1, keepdim=True).sigmoid()


class Statistics(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH)

    def forward(self, x):
        return super().forward(x.mT).mT


class Gated(nn.Module):
    """Starts at zero, as LoRA's second matrix does, so that its own weights would hide the convolution."""

    def __init__(self):
        super().__init__()
        self.convolution, self.gate = Convolution(), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return self.gate * self.convolution(x)


class InBackward(Tokenwise):
    """Only its gradient mixes tokens."""

    def forward(self, x):
        y = super().forward(x)
        mixed = y.cumsum(1)
        return y + (mixed - mixed.detach())


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 4)

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        chosen = self.admit(F.one_hot(scores.argmax(-1), 4))
        return torch.einsum("bse,bsi,eio->bso", scores * chosen, x, self.experts)

    def admit(self, chosen):
        return chosen


class CapacityFactor(Routed):
    def admit(self, chosen):
        return chosen * (chosen.cumsum(1) <= 3 * chosen.shape[1] // 4)


class FixedCapacity(Routed):
    def __init__(self):
        super().__init__()
        self.capacity = 100

    def admit(self, chosen):
        return chosen * (chosen.cumsum(1) <= self.capacity)


class EvenOnly(Tokenwise):
    """Raises on the rank that gets an odd number of tokens, while the other goes on to attention."""

    def forward(self, x):
        assert x.shape[1] % 2 == 0 or x.shape[1] > 8, "an odd run"
        return super().forward(x)


class Block(nn.Module):
    def __init__(self, mixer, index, shifts_at=None, width=WIDTH):
        super().__init__()
        self.norm, self.mixer, self.attention = nn.LayerNorm(width), mixer, Attention(width)
        self.index, self.shifts_at = index, shifts_at

    def forward(self, x):
        x = x + self.mixer(self.norm(x))
        return x + self.attention(x.roll(1, 1) if self.index == self.shifts_at else x)


class Language(nn.Module):
    """Of its four blocks, the third has the mixer."""

    def __init__(self, mixer=Tokenwise, shifts_at=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        mixers = [Tokenwise(), Tokenwise(), mixer(), Tokenwise()]
        self.blocks = nn.ModuleList(Block(each, index, shifts_at) for index, each in enumerate(mixers))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, labels):
        x = self.embedding(ids)
        for block in self.blocks:
            x = self.between(block(x))
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())

    def between(self, x):
        return x

    def batch(self, generator):
        ids, labels = torch.randint(VOCABULARY, (2, 2, 9), generator=generator)
        return {"ids": ids, "labels": labels}


class MixesBetweenBlocks(Language):
    def between(self, x):
        return x - x.cumsum(1) / 9


class Penalized(Language):
    def forward(self, ids, labels):
        return super().forward(ids, labels) + self.blocks[2].mixer.penalty


class TakesRecords(Language):
    """No input can be made up for it."""

    def forward(self, record):
        return super().forward(record["ids"], record["labels"])

    def batch(self, generator):
        return {"record": super().batch(generator)}


class Scaled(Block):
    def forward(self, x, scales):
        return super().forward(x * scales)


class NothingToGuess(TakesRecords):
    """Nor for its blocks."""

    def __init__(self, mixer=Tokenwise):
        super().__init__()
        self.blocks = nn.ModuleList(Scaled(each(), 0) for each in (Tokenwise, mixer))

    def forward(self, record):
        x = self.embedding(record["ids"])
        for block in self.blocks:
            x = block(x, torch.linspace(1, 2, x.shape[1], device=x.device)[:, None])
        return F.cross_entropy(self.head(x).flatten(0, 1), record["labels"].flatten())


class Turned(Block):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1)


class SequenceFirst(Language):
    def __init__(self, mixer=Tokenwise):
        super().__init__()
        self.blocks = nn.ModuleList(Turned(each(), 0) for each in (Tokenwise, mixer))

    def batch(self, generator):
        return {name: each.T.contiguous() for name, each in super().batch(generator).items()}
