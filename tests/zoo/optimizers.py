"""Optimizers in plain PyTorch that no list of names knows, each with one habit."""

from contextlib import contextmanager

import torch
import torch.distributed as dist


class PerTensor(torch.optim.Optimizer):
    """Subclasses give `direction`. Each call of `step` is counted in the groups."""

    def __init__(self, params, lr=0.05, **settings):
        super().__init__(params, {"lr": lr, "calls": 0, **settings})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            group["calls"] += 1
            for place, param in enumerate(group["params"]):
                if param.grad is not None:
                    param.sub_(self.direction(param, group, place), alpha=group["lr"])
        return loss


def unit(tensor):
    """Goes through a Python number, which on a DTensor would be one rank's part of the norm."""
    return tensor / (tensor.norm().item() + 1e-3)


class Normalized(PerTensor):
    """Keeps a momentum and a statistic of another shape, and slows down with each call."""

    def direction(self, param, group, place):
        state = self.state[param]
        state["momentum"] = state.get("momentum", 0) / 2 + param.grad
        state["columns"] = state.get("columns", 0) + param.grad.square().sum(0)
        return unit(state["momentum"] / (1 + state["columns"])) / group["calls"] + 0.1 * param


class Orthogonal(torch.optim.Optimizer):
    """A small Muon with one group for matrices and one for the rest. It keeps nothing but each tensor's state."""

    def __init__(self, model):
        groups = [[param for param in model.parameters() if (param.dim() == 2) == flag] for flag in (True, False)]
        super().__init__([{"params": groups[0], "matrices": True}, {"params": groups[1]}], {"matrices": False})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                update = self.state[param].setdefault("momentum", torch.zeros_like(param)).lerp_(param.grad, 0.5)
                if group["matrices"]:
                    update = unit(update)
                    update = 1.5 * update - 0.5 * update @ update.T @ update
                param.sub_(update, alpha=0.05)


class CountsInFirst(torch.optim.Optimizer):
    """Keeps its one counter in the state of its first parameter, as L-BFGS does."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        state = self.state[params[0]]
        state["calls"] = state.get("calls", 0) + 1
        for param in params:
            if param.grad is not None:
                param.sub_(unit(param.grad), alpha=0.05 / state["calls"])


class WarmsUp(PerTensor):
    """SGD at first."""

    warm_up = 4

    def direction(self, param, group, place):
        state = self.state[param]
        state["step"] = state.get("step", 0) + 1
        return unit(param.grad) if state["step"] > self.warm_up and param.dim() == 2 else param.grad


class WarmsUpSlowly(WarmsUp):
    warm_up = 50_000


class Switched(PerTensor):
    """SGD, until the script says otherwise."""

    def direction(self, param, group, place):
        return unit(param.grad) if group.get("normalize") else param.grad


class ByPlace(PerTensor):
    def direction(self, param, group, place):
        return param.grad / (1 + place)


class ByIdentity(PerTensor):
    """Tells its parameters apart by a set, a list, a name, an attribute and a flag that it puts in the state."""

    def __init__(self, model):
        super().__init__(model.named_parameters())
        self.fast, self.faster = {id(model.stem.weight)}, [model.head.weight]
        for param in model.parameters():
            self.state[param]["is_matrix"] = param.dim() == 2
            param.pace = 0.5 if param.dim() == 1 else 1.0

    def direction(self, param, group, place):
        pace = param.pace + (id(param) in self.fast) + any(param is other for other in self.faster)
        pace += "norm" in group["param_names"][place]
        return pace * (unit(param.grad) if self.state[param]["is_matrix"] else param.grad)


class Hasty(torch.optim.Optimizer):
    """Takes for granted that each group has parameters and each has a gradient, which it drops. It assigns `.data`."""

    def __init__(self, params):
        super().__init__(params, {"calls": 0})

    def step(self):
        for group in self.param_groups:
            norms = torch.stack([param.grad.norm() for param in group["params"]])
            group["calls"] += 1
            for param, norm in zip(group["params"], norms, strict=True):
                param.data = param.data - 0.05 * param.grad / (norm + 1e-3) / group["calls"]
                param.grad = None


class ClipsGlobally(PerTensor):
    """One norm over all tensors, which ordinary gradients do not reach."""

    limit = 100.0

    def step(self, closure=None):
        gradients = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        norm = sum(gradient.square().sum() for gradient in gradients).sqrt()
        for group in self.param_groups:
            for param in group["params"]:
                param.data.sub_(param.grad * group["lr"] * (self.limit / norm).clamp(max=1))


class CoupledLater(PerTensor):
    """After a warm-up it divides by a norm over all tensors, which it adds up in Python."""

    def direction(self, param, group, place):
        if group["calls"] < 500:
            return param.grad
        return param.grad / sum(other.grad.norm().item() for other in group["params"] if other.grad is not None)


class FindsItsRate(PerTensor):
    """Keeps a sum over all tensors in its group, which matters only once it has grown, as Prodigy's does."""

    def direction(self, param, group, place):
        group["distance"] = group.get("distance", 0.0) + param.grad.abs().sum().item()
        return param.grad * max(1.0, 1e-15 * group["distance"])


class Ascends(Switched):
    """Sharpness-aware, by a method that the loop calls."""

    @torch.no_grad()
    def ascend(self, radius):
        params = [param for param in self.param_groups[0]["params"] if param.grad is not None]
        norm = sum(param.grad.square().sum() for param in params).sqrt()
        for param in params:
            param.add_(param.grad * radius / norm)


class Averaging(PerTensor):
    """Schedule-free: it trains at a point between a fast sequence and that sequence's mean, and evaluates the mean."""

    def __init__(self, params):
        super().__init__(params, training=False)

    def direction(self, param, group, place):
        assert group["training"], "call train() first"
        fast, weight = self.state[param].setdefault("fast", param.clone()), 1 / group["calls"]
        mean = 2 * param - fast
        fast.sub_(param.grad.mul_(2), alpha=group["lr"])
        return (param - (mean.lerp(fast, weight) + fast) / 2) / group["lr"]

    def train(self):
        self._move(True, 0.5)

    def eval(self):
        self._move(False, -1.0)

    @contextmanager
    def evaluating(self):
        self.eval()
        yield
        self.train()

    def rate(self):
        return self.param_groups[0]["lr"]

    def parameters(self):
        return list(self.param_groups[0]["params"])

    @torch.no_grad()
    def _move(self, training, weight):
        for group in self.param_groups:
            if group["training"] != training:
                for param in group["params"]:
                    if "fast" in self.state[param]:
                        param.lerp_(self.state[param]["fast"].to(param.device), weight)
                group["training"] = training


class ElementsByIdentity(PerTensor):
    """Steps each element by itself, at a pace that it looks up for the parameter."""

    def __init__(self, model):
        super().__init__(model.parameters())
        self.fast, self.faster = {id(model.stem.weight)}, [model.head.bias, model.head.weight]
        self.paces = {model.blocks[1].up.weight: 3.0}

    def direction(self, param, group, place):
        pace = self.paces.get(param, 1.0) + (id(param) in self.fast) + any(param is other for other in self.faster)
        return pace * param.grad


class FaintlyCoupled(PerTensor):
    """Its small decay is divided by a statistic of all tensors."""

    def direction(self, param, group, place):
        gradients = [each.grad for each in group["params"] if each.grad is not None]
        mean = sum(gradient.square().sum() for gradient in gradients) / sum(each.numel() for each in gradients)
        return param.grad + 1e-5 * param / mean.sqrt()


class SharesOut(torch.optim.Optimizer):
    """Each rank steps some of the tensors and sends them to the others, as distributed Muons do."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        for place, param in enumerate(self.param_groups[0]["params"]):
            if place % size == rank:
                self.state[param]["last"] = param.grad.clone()
                param.sub_(unit(param.grad), alpha=0.05)
            if size > 1:
                copies = [torch.empty_like(param) for _ in range(size)]
                dist.all_gather(copies, param)
                param.copy_(copies[place % size])
