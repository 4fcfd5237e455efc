"""The oracle: the user's loop in plain PyTorch, in one process. It imports nothing of shardwright's.

A test model is built by a function of no arguments. It has `batch(generator)`, which makes one
micro-batch as a dict, and `model(**batch)` gives the loss or an object with `.loss`.
"""

import torch


def sgd(model, lr=0.1):
    return torch.optim.SGD(trainable(model), lr=lr, momentum=0.9, weight_decay=0.01)


def adamw(model):
    """With a large epsilon, since Adam magnifies rounding where a gradient is near 0."""
    return torch.optim.AdamW(trainable(model), lr=0.01, eps=1e-3)


def trainable(model):
    """A test model lists in `also_trained` the hidden weights that its author gives to the optimizer."""
    weights = [*model.parameters(), *getattr(model, "also_trained", list)()]
    return [weight for weight in dict.fromkeys(weights) if weight.requires_grad]


def build(make, seed=0):
    torch.manual_seed(seed)
    return make()


def batches_for(model, step, ranks, micro=1):
    """One step's micro-batches: `[micro][rank]`."""
    seeds = [[1000 * step + 10 * index + rank for rank in range(ranks)] for index in range(micro)]
    return [[model.batch(torch.Generator().manual_seed(seed)) for seed in row] for row in seeds]


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output.loss


def train_alone(make, ranks, optimizer=sgd, steps=3, accumulate=1, max_grad_norm=None, autocast=None, loss=None):
    """The model after each step was taken on the mean of all ranks' micro-batch losses."""
    model = build(make)
    return run_alone(model, optimizer(model), ranks, range(steps), accumulate, max_grad_norm, autocast, loss)


def run_alone(model, opt, ranks, steps, accumulate=1, max_grad_norm=None, autocast=None, loss=None):
    for step in steps:
        opt.zero_grad()
        batches = [batch for row in batches_for(model, step, ranks, accumulate) for batch in row]
        for batch in batches:
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                value = loss(model, batch) if loss else loss_of(model(**batch))
            (value / len(batches)).backward()
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(trainable(model), max_grad_norm)
        opt.step()
    return model


def assert_close(actual, expected, tolerance=1e-5):
    """For two state dicts."""
    assert actual.keys() == expected.keys(), f"keys differ: {actual.keys() ^ expected.keys()}"
    for key, value in expected.items():
        got = actual[key].detach().cpu()
        torch.testing.assert_close(got, value.detach(), atol=tolerance, rtol=0, msg=lambda text, k=key: f"{k}: {text}")
