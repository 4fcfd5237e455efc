"""The protocol that every engine implements. The defaults are those of an engine that keeps everything whole."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.engines.buffers import Buffers
from shardwright.engines.contents import Contents
from shardwright.engines.weights import Weight, remember, weight_of
from shardwright.nested import local
from shardwright.normalization.place import Staged
from shardwright.planning.plan import ModelPlan, Plan, TensorPlan
from shardwright.runtime.world import World

live: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class GradientReports(Protocol):
    """What an engine and its model tell the owner of gradient state, which is `step.gradients.GradientState`."""

    running: bool  # a backward pass is adding to the model's gradients

    def watch(self) -> None: ...

    def attach(self, weight: Weight, leaf: torch.Tensor) -> torch.autograd.graph.Node: ...

    def before_forward(self, inputs: object) -> None: ...

    def after_forward(self, output: object) -> None: ...

    def zero_grad(self, set_to_none: bool) -> bool: ...

    def no_sync(self) -> AbstractContextManager[None]: ...


class Engine:
    gradient_state: GradientReports  # set before `wrap`
    defers_reduction = False  # a backward pass without `sync` leaves each rank's own gradients
    holds_storage = False  # the weights must stay in the memory that the engine gave them

    def __init__(self, model: ModelPlan, plan: Plan, here: World) -> None:
        self.module, self.options, self.traits, self.here = model.survey.root, plan.options, plan.traits, here
        self.shards, self.plan = plan.shards, replace(plan, models=[])
        self.norm_group: Any = None  # the ranks among which a split gradient is divided
        self.weights: list[Weight] = []
        self.borrowed: list[Weight] = []  # run by another engine: shared with an earlier model, or added later
        self.adopter: weakref.ref[Engine] | None = None  # of the model that this engine's weights were added to
        self.contents = Contents(model.survey.root)
        self.first_buffers = [found for found in model.survey.tensors if found.saved and found.kind == "buffer"]
        self.buffers = Buffers(self.contents, here)
        self.removed: set[Weight] = set()  # no longer in the model
        self.revision = 0  # counts changes to the model since `prepare`
        self.follow_changes: Callable[[], None] = lambda: None  # adopts or refuses them
        self.views: dict[Weight, torch.Tensor] = {}  # where whole weights must lie, in the engine's flat buffers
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

    def abandon_forward(self) -> None:
        """After a call that raised."""

    def leaves(self) -> Iterable[tuple[Weight, torch.Tensor]]:
        """The tensors to which autograd gives the weights' gradients."""
        return ((weight, weight.param) for weight in self.weights)

    def begin_backward(self, sync: bool) -> None:
        """Before the first gradient of a backward pass. Without `sync`, reducing may be put off."""

    def takes_sparse(self, weight: Weight) -> bool:
        """Whether the weight's gradient may be sparse."""
        return self.traits.one_process

    def on_gradient(self, weight: Weight, gradient: torch.Tensor | None, repeated: bool) -> torch.Tensor | None:
        """Returns what to add to `.grad`. Under reentrant checkpointing, one weight can get several in a pass."""
        return gradient

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        """After its last. A weight that got no gradient here counts as zeros."""

    def after_backward(self) -> None:
        """After the autograd callbacks that `end_backward` queued."""

    def count_sent(self, arrived: set[int]) -> int:
        """How far a backward pass that raised had got with its collectives; 0 if it had started none."""
        return 0

    def abandon_backward(self, arrived: set[int]) -> None:
        """After a backward pass that raised. Weights that it reached must be left with some `.grad`."""

    # The step

    def reduce_deferred(self) -> None:
        """Reduces what the last backward pass left, if the engine `defers_reduction`."""

    def reduce_assigned(self, weights: list[Weight], after_backward: bool) -> None:
        """Reduces or refuses gradients that the script has assigned to `.grad`."""

    def note_views(self) -> None:
        self.views = {weight: weight.param.detach() for weight in self.trained}

    def restore_views(self) -> None:
        """Assigning to `.data` takes a weight out of the buffer that the engine steps and sends."""
        for weight, view in self.views.items():
            if weight.param.data_ptr() != view.data_ptr():
                view.data.copy_(weight.param.detach())
                weight.param.data = view

    def gradient(self, weight: Weight) -> torch.Tensor | None:
        """What this rank holds of the gradient, as a plain tensor."""
        gradient = weight.param.grad
        if gradient is None or gradient.is_sparse:  # writing to a sparse tensor's alias would not reach the tensor
            return gradient
        return local(gradient)

    def gradients(self, weights: Iterable[Weight]) -> list[torch.Tensor]:
        return [gradient for weight in weights if (gradient := self.gradient(weight)) is not None]

    def clear_gradients(self, weights: Iterable[Weight], set_to_none: bool = True) -> None:
        for weight in weights:
            if set_to_none:
                weight.param.grad = None
            elif (gradient := self.gradient(weight)) is not None:
                gradient.zero_()

    def wait_for_uploads(self) -> None:
        """Offloaded shards are sent without blocking, so the host must wait before it writes to them."""
        if self.options.offload == "all" and self.here.device.type != "cpu":
            torch.accelerator.synchronize(self.here.device)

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
