"""The plain PyTorch that the script and the oracle share: a model, its data, its optimizer and the edits to it."""

import random

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

WIDTH = 5  # which two ranks cannot split evenly
GLOBAL_BATCH = 8
EMA_DECAY = 0.7


class Float32Linear(nn.Module):
    """Autocast leaves this layer alone, so an fp16 program tests loss scaling at the tolerance of fp32."""

    def __init__(self, inputs, outputs):
        super().__init__()
        layer = nn.Linear(inputs, outputs)
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return nn.functional.linear(x, self.weight, self.bias)


def linear(habits):
    return (Float32Linear if "precision" in habits else nn.Linear)(WIDTH, WIDTH)


class Block(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.layer = linear(habits)

    def forward(self, x):
        return x + self.layer(x).tanh()


def out_of_memory(*_):
    raise torch.OutOfMemoryError("out of memory, as the program planned")


class Net(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.habits = habits
        self.stem = linear(habits)
        self.blocks = nn.ModuleList([Block(habits), Block(habits)])
        self.head = linear(habits)
        if "tied" in habits:
            self.head.weight = self.stem.weight
        if "unused" in habits:
            self.unused = nn.Parameter(torch.randn(3))
        if "branch" in habits:
            self.branch = linear(habits)
        if "spectral_norm" in habits:
            nn.utils.parametrizations.spectral_norm(self.blocks[1].layer)
        if "buffer" in habits:
            self.register_buffer("center", None if habits["buffer"] == "from None" else torch.zeros(WIDTH))

    def forward(self, x, rows, epoch=0, fails=None):
        if "edit_in_forward" in self.habits and torch.is_grad_enabled():
            self.blocks[0].layer.weight.data.clamp_(-0.35, 0.35)
        if "buffer" in self.habits:
            if self.training and torch.is_grad_enabled() and (epoch > 0 or "late_buffer" not in self.habits):
                self.move_center(x.mean(0))
            x = x if self.center is None else x - self.center
        x = self.run_block(0, self.stem(x))
        if fails == "forward_fails":
            out_of_memory()
        if fails == "backward_fails":
            x.register_hook(out_of_memory)
        x = self.run_block(1, x)
        if "branch" in self.habits and int(rows[0]) % 3 == 0:
            x = x + self.branch(x)
        return x if "head_in_loop" in self.habits else self.head(x)

    def run_block(self, index, x):
        if torch.is_grad_enabled() and self.habits.keys() & {"reentrant", "nonreentrant"}:
            return checkpoint(self.blocks[index], x, use_reentrant="reentrant" in self.habits)
        return self.blocks[index](x)

    def move_center(self, mean):
        if self.center is None:
            self.center = mean
        elif self.habits["buffer"] == "in place":
            self.center.lerp_(mean, 0.3)
        elif self.habits["buffer"] == "through .data":
            self.center.data.lerp_(mean, 0.3)
        else:
            self.center = self.center.lerp(mean, 0.3)


def build(program, seed):
    torch.manual_seed(seed)
    return Net(program.habits)


def samples(program):
    """Each has its row number, and a mask that says whether it counts."""
    generator, count = torch.Generator().manual_seed(program.seed), program.batches * GLOBAL_BATCH
    x, y = torch.randn(2, count, WIDTH, generator=generator)
    mask = torch.ones(count)
    if "weighted" in program.habits:
        mask[1::2] = (torch.rand(count // 2, generator=generator) < 0.5).float()
    for index in range(program.batches):
        if program.happens("empty", index):
            mask[index * GLOBAL_BATCH + GLOBAL_BATCH // 2 : (index + 1) * GLOBAL_BATCH] = 0
    return [{"x": x[row], "y": y[row], "mask": mask[row], "rows": row} for row in range(count)]


def micro_batches(program, batch):
    count = program.habits.get("split", 1)
    return [{key: value.chunk(count)[part] for key, value in batch.items()} for part in range(count)]


def mishaps(program, epoch, index, part):
    """What goes wrong in this micro-batch. The parts of a split batch take turns by epoch."""
    if part != epoch % program.habits.get("split", 1):
        return []
    return [name for name in ("forward_fails", "backward_fails", "nan", "overflow") if program.happens(name, index)]


def summed_losses(program, model, batch, epoch, fails=None):
    """Yields the loss of each backward pass, summed over the rows that count."""
    for scale in (1.0, 0.5) if "two_backwards" in program.habits else (1.0,):
        output = model(batch["x"] * scale, batch["rows"], epoch, fails)
        if "two_forwards" in program.habits:
            output = output - 0.5 * model(batch["x"].flip(1), batch["rows"], epoch)
        if "head_in_loop" in program.habits:
            output = nn.functional.linear(output, model.head.weight, model.head.bias)
        losses = (output - batch["y"]).square().mean(1)
        if "penalty" in program.habits:
            losses = losses + 0.05 * (model.stem.weight.square().sum() + model.blocks[1].layer.bias.norm())
        yield (losses * batch["mask"]).sum()


def mask_gradient(model):
    model.stem.weight.register_hook(lambda gradient: gradient.tril())


class MatrixWise(torch.optim.Optimizer):
    """Shortens each tensor's gradient by its norm, and so cannot be stepped in parts."""

    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    velocity = self.state[param].setdefault("velocity", torch.zeros_like(param))
                    velocity.mul_(0.8).add_(param.grad / (1 + param.grad.norm()))
                    param.data.sub_(velocity, alpha=group["lr"])
        return loss


class StepsTwice(torch.optim.Optimizer):
    def step(self, closure=None):
        super().step(closure)
        return super().step(closure)


class SGDTwice(StepsTwice, torch.optim.SGD):
    pass


class AdamWTwice(StepsTwice, torch.optim.AdamW):
    pass


def make_optimizer(program, model):
    twice, fused = "closure_twice" in program.habits, program.habits.get("fused")
    if "matrix_wise" in program.habits:
        return MatrixWise(model.parameters(), {"lr": 0.03})
    if "adamw" in program.habits:  # with a large epsilon, since Adam magnifies rounding where a gradient is near 0
        return (AdamWTwice if twice else torch.optim.AdamW)(model.parameters(), lr=0.01, eps=1e-3, fused=fused)
    kind = SGDTwice if twice else torch.optim.SGD
    return kind(model.parameters(), lr=0.02, momentum=0.8, weight_decay=0.01, fused=fused)


def make_scheduler(program, optimizer):
    if "plateau" in program.habits:
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    if program.habits.keys() & {"step_scheduler", "epoch_scheduler"}:
        return lr_scheduler.ExponentialLR(optimizer, 0.85)
    return None


def metric(program, epoch, rank):
    return random.Random(f"{program.seed} {epoch} {rank}").random()


def set_frozen(program, model, steps):
    if "freeze" in program.habits:
        model.blocks[0].requires_grad_(steps - program.habits["freeze"] not in (0, 1))


def make_anchor(program):
    return build(program, seed=500).requires_grad_(False) if "anchor" in program.habits else None


def shrink_a_column(model):
    model.blocks[0].layer.weight.data[:, 1] *= 0.8


def edit_weights(program, model, anchor):
    weight, how = model.stem.weight, program.habits.get("edit")
    with torch.no_grad():
        if how == "in place":
            weight.mul_(0.95)
        elif how == "by row":
            weight[2:4] *= 0.9
        elif how == "by mask":
            weight[torch.eye(WIDTH, dtype=torch.bool, device=weight.device)] = 0.1
    if anchor is not None:
        for param, target in zip(model.blocks[0].parameters(), anchor.blocks[0].parameters(), strict=True):
            param.data.lerp_(target.data, 0.05)
    if "edit_data" in program.habits:
        model.head.bias.data = model.head.bias.data * 0.9


def new_head(program, seed):
    torch.manual_seed(1000 + seed)
    return linear(program.habits)
