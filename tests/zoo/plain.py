"""Models in plain PyTorch, each with one habit that hurts users."""

import dataclasses
import functools
from collections import OrderedDict, namedtuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH = 6


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """The ordinary model. Subclasses change `features`."""

    width = WIDTH

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(self.width, self.width)
        self.blocks = nn.ModuleList(Block(self.width) for _ in range(2))
        self.head = nn.Linear(self.width, 1)  # fewer rows than ranks

    def batch(self, generator):
        return {"x": torch.randn(4, self.width, generator=generator), "y": torch.randn(4, 1, generator=generator)}

    def encode(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x

    def features(self, x):
        return self.encode(x)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.features(x)).float(), y.float()) / 4


def samples(count):
    generator = torch.Generator().manual_seed(1)
    return [{"x": torch.randn(6, generator=generator), "y": torch.randn(1, generator=generator)} for _ in range(count)]


class Wide(Net):
    width = 64


def frozen(module):
    return module.requires_grad_(False)


class Captioner(Net):
    """LLaVA's way: a frozen tower in a list."""

    def __init__(self):
        super().__init__()
        self.vision_tower = [frozen(nn.Sequential(Block(), Block()))]

    def features(self, x):
        return self.encode(self.vision_tower[0](x))


class Llava(Captioner):
    """With an fp16 tower and a projector, and the output that Trainer takes."""

    def __init__(self):
        super().__init__()
        self.vision_tower[0].half()
        self.projector = nn.Linear(6, 6)

    def forward(self, x, y):
        return {"loss": super().forward(self.projector(x), y)}


@dataclasses.dataclass
class Record:
    layer: nn.Module
    shift: torch.Tensor


class Slotted:
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer


class Plain:
    def __init__(self):
        self.layer, self.scale = frozen(nn.Linear(WIDTH, WIDTH)), torch.rand(WIDTH)

    def apply(self, x):
        return self.layer(x) * self.scale


Pair = namedtuple("Pair", "layer shift")


class HidesEverywhere(Net):
    def __init__(self):
        super().__init__()

        def layer():
            return frozen(nn.Linear(WIDTH, WIDTH))

        self.nest = {"a": [(layer(),)], 3: OrderedDict(b=torch.randn(WIDTH))}
        self.record, self.pair = Record(layer(), torch.randn(WIDTH)), Pair(layer(), torch.randn(WIDTH))
        self.slotted, self.method, self.call = Slotted(layer()), Plain().apply, layer().forward
        self.partial = functools.partial(F.linear, weight=torch.randn(WIDTH, WIDTH) / 3)
        captured = layer()
        self.closure = lambda x: captured(x)
        self.__dict__["direct"] = layer()
        self.mask = torch.rand(WIDTH)
        self.again = [self.mask, self.nest]

    def features(self, x):
        x = self.nest["a"][0][0](x) + self.nest[3]["b"]
        x = self.pair.layer(self.record.layer(x) + self.record.shift) + self.pair.shift
        x = self.direct(self.closure(self.partial(self.call(self.method(self.slotted.layer(x))))))
        return self.encode(x * self.mask + self.again[0])


class PointsBack(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0].parent = [self]
        self.order = [self.blocks[1], self.blocks[0]]
        self.weights = [self.stem.weight]

    def features(self, x):
        x = self.stem(x) + F.linear(x, self.weights[0])
        return self.order[1](self.order[0](x))


class HiddenButTrained(Net):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)]
        self.gains = {"last": nn.Parameter(torch.rand(WIDTH))}

    def also_trained(self):
        return [*self.layers[0].parameters(), *self.layers[1].parameters(), self.gains["last"]]

    def hidden_state(self):
        layers = {f"layers.{key}": value for key, value in nn.ModuleList(self.layers).state_dict().items()}
        return {**layers, "gains.last": self.gains["last"]}

    def features(self, x):
        return self.encode(self.layers[1](self.layers[0](x))) * self.gains["last"]


class TiedAcrossBlocks(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.unstem = nn.Linear(WIDTH, WIDTH)
        self.unstem.weight = self.stem.weight

    def features(self, x):
        return self.unstem(self.encode(x))


class RepeatsABlock(Net):
    def __init__(self):
        super().__init__()
        self.blocks.append(self.blocks[0])


class NeverUsed(Net):
    def __init__(self):
        super().__init__()
        self.pooler, self.blocks[0].spare = nn.Linear(WIDTH, 3), nn.Linear(2, 2)


class OddShapes(Net):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.heads = nn.ModuleDict({"a": nn.Linear(WIDTH, WIDTH), "b": nn.Linear(WIDTH, WIDTH)})
        self.shifts = nn.ParameterList(torch.randn(1, WIDTH) for _ in range(2))
        self.register_buffer("steps", torch.arange(WIDTH))

    def features(self, x):
        x = self.heads["b"](self.heads["a"](self.encode(x) + self.shifts[0])) + self.shifts[1]
        return x * self.temperature.exp() + self.steps / 10


class ReadsAChildsWeight(Net):
    def features(self, x):
        x = F.linear(x, self.blocks[0].up.weight)[:, :WIDTH]
        return F.linear(self.encode(x), self.blocks[1].down.weight[:, :WIDTH])


class TwoForwardsWithBatchNorm(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def features(self, x):
        return self.norm(self.encode(x)) + self.norm(self.encode(x.flip(1)))


class CheckpointsItself(Net):
    def features(self, x):
        x = checkpoint(self.blocks[0], self.stem(x), use_reentrant=False)
        return checkpoint(self.blocks[1], x, use_reentrant=True)


class InPlaceOnViews(Net):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))

    def features(self, x):
        return self.encode(self.mlp(x.view(2, 2, WIDTH)).view(4, WIDTH))


class Attends(Net):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2)
        self.scaled = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

    def features(self, x):
        return self.encode(self.scaled(self.attention(x, x, x)[0]))


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(WIDTH, WIDTH)

    def features(self, x):
        return self.encode(self.rnn(x)[0])


class PartlyFrozen(Net):
    def __init__(self):
        super().__init__()
        frozen(self.blocks[0])
        frozen(self.blocks[1].up)


class Routed(Net):
    """Which expert runs depends on the batch, so on the step and the rank."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def batch(self, generator):
        seed = generator.initial_seed()
        return {**super().batch(generator), "expert": (seed // 1000 + seed % 10) % 3}

    def forward(self, x, y, expert):
        return super().forward(self.experts[expert](x), y)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        stages = [nn.Sequential(nn.Conv2d(c, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for c in (3, 4)]
        self.stages, self.head = nn.Sequential(*stages), nn.Linear(4, 3)

    def batch(self, generator):
        return {"x": torch.randn(4, 3, 5, 5, generator=generator), "y": torch.randint(3, (4,), generator=generator)}

    def forward(self, x, y):
        return F.cross_entropy(self.head(self.stages(x).mean((2, 3))), y)


HABITS = [
    *(Net, Captioner, HidesEverywhere, PointsBack, HiddenButTrained, TiedAcrossBlocks, RepeatsABlock, NeverUsed),
    *(OddShapes, ReadsAChildsWeight, TwoForwardsWithBatchNorm, CheckpointsItself, InPlaceOnViews, Attends),
    *(Recurrent, PartlyFrozen, ConvNet),
]
