"""The protocol that every engine implements. The defaults are those of an engine that keeps everything whole."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.engines.backward import Watch
from shardwright.engines.buffers import Buffers
from shardwright.engines.weights import Weight, remember, weight_of
from shardwright.nested import local
from shardwright.normalization.place import Staged
from shardwright.planning.plan import ModelPlan, Plan, TensorPlan
from shardwright.runtime.world import World

live: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(self, model: ModelPlan, plan: Plan, here: World) -> None:
        self.module, self.options, self.traits, self.here = model.survey.root, plan.options, plan.traits, here
        self.shards = plan.shards
        self.norm_group: Any = None  # the ranks among which a split gradient is divided
        self.weights: list[Weight] = []
        self.borrowed: list[Weight] = []  # shared with a model that was prepared earlier, whose engine runs them
        self.buffers = Buffers(model, here)
        self.watch = Watch(self)
        self.prepared: nn.Module = self.module
        live.add(self)

    # Preparing

    @classmethod
    def check(cls, plan: Plan, optimizers: list[Optimizer], here: World) -> None:
        """Refuses what only the running engine can tell, before anything has changed. All ranks call it."""

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        """Takes over the placed model. `staged` holds this rank's part of each split weight."""
        self.enlist(model)

    def enlist(self, model: ModelPlan) -> dict[TensorPlan, Weight]:
        enlisted = {}
        for tensor in model.tensors:
            found = tensor.found
            if found.kind != "parameter":
                continue
            if (earlier := weight_of(found.tensor)) is not None:
                self.borrowed.append(earlier)
                continue
            span = tensor.span(self.here.rank % self.shards, self.shards)
            facts = (found.path, found.saved, tensor.shape, tensor.dtype, tensor.trains, found.hidden)
            split = tensor.split is not None
            weight = Weight(self, len(self.weights), *facts, found.tensor, span, found.tensor, span, split, split)
            remember(found.tensor, weight)
            self.weights.append(weight)
            enlisted[tensor] = weight
        return enlisted

    @property
    def trained(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.trains]

    # Forward and backward

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs one outermost call of the model or of one of its methods."""
        return method(*args, **kwargs)

    def begin_backward(self, sync: bool) -> None:
        """Before the first gradient of a backward pass. Without `sync`, reducing may be put off."""

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        """After its last. A weight that got no gradient here counts as zeros."""

    def abandon_backward(self) -> None:
        """After a backward pass that raised."""

    # The step

    def finish_gradients(self, weights: list[Weight]) -> None:
        """Reduces whatever was put off, so that `gradient` is the mean over ranks."""

    def gradient(self, weight: Weight) -> torch.Tensor | None:
        """What this rank holds of the gradient, as a plain tensor."""
        gradient = weight.param.grad
        return None if gradient is None else local(gradient)

    def gradients(self, weights: Iterable[Weight]) -> list[torch.Tensor]:
        return [gradient for weight in weights if (gradient := self.gradient(weight)) is not None]

    def has_gradient(self, weight: Weight) -> bool:
        """The same on all ranks."""
        return weight.param.grad is not None

    def clear_gradients(self, weights: Iterable[Weight], set_to_none: bool = True) -> None:
        for weight in weights:
            if set_to_none:
                weight.param.grad = None
            elif (gradient := self.gradient(weight)) is not None:
                gradient.zero_()

    def stepping(self) -> AbstractContextManager[None]:
        """Around an optimizer's step on the operands. Afterwards the model computes with the new weights."""
        return nullcontext()

    # State, by weight

    def part(self, weight: Weight) -> torch.Tensor:
        """The elements of `weight.span`, to read or, inside `editing`, to write. Of any shape."""
        return local(weight.param)

    def editing(self) -> AbstractContextManager[None]:
        """Around writes to `part`."""
        return nullcontext()

    def as_state(self, weight: Weight, elements: torch.Tensor) -> torch.Tensor:
        """The elements of `weight.operand_span`, in the form that optimizer state has."""
        assert weight.operand is not None
        return elements.view(local(weight.operand).shape)

    def as_shared_state(self, weight: Weight, whole: torch.Tensor) -> torch.Tensor:
        """Optimizer state of another shape than its weight's, in the form that the step can use."""
        return whole


@contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    """Replaces attributes of a library for the length of one constructor call."""
    before = {name: getattr(owner, name) for name in replacements}
    for name, value in replacements.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
