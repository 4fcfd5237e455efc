"""Follows backward passes by their gradients, so that it does not matter how the forward was called.

The private names of autograd that we use are here.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from shardwright.engines.lockstep import Lockstep
from shardwright.engines.weights import Weight
from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in
from shardwright.paths import shown
from shardwright.planning.traits import Traits

if TYPE_CHECKING:
    from shardwright.engines.base import Engine


class Listener(Protocol):
    """An optimizer's accumulation window."""

    taken: int

    @property
    def will_step(self) -> bool: ...

    def weights_of(self, engine: "Engine") -> list[Weight]: ...

    def backward_ended(self) -> None: ...


@dataclass
class Pass:
    """The backward pass that is running, and what `sw.backward` said about it."""

    scale: float | None = None  # None for a plain `loss.backward()`
    weight: Any = None
    watches: list["Watch"] = field(default_factory=list)
    queued: bool = False


current = Pass()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _later(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _expect_end(*_: Any) -> None:
    if not current.queued:
        current.queued = True
        _later(lambda: _later(_end))  # twice, to run after the callbacks that engines queue meanwhile


def _end() -> None:
    for watch in current.watches:
        watch.end()
    _later(_tell_listeners)


def _tell_listeners() -> None:
    try:
        for listener in dict.fromkeys(listener for watch in current.watches for listener in watch.listeners):
            listener.backward_ended()
    finally:
        for watch in current.watches:
            watch.running = False
        current.watches, current.queued = [], False


def recover() -> None:
    """Forgets a backward pass that raised."""
    if current.queued and not in_backward():
        for watch in current.watches:
            watch.running = False
            watch.engine.abandon_backward()
        current.watches, current.queued = [], False


def mark_outputs(output: Any, traits: Traits) -> None:
    """Ties the end to the outer pass. Reentrant checkpointing runs inner ones, which end sooner."""
    passes: set[int] = set()

    def with_gathered_weights(*_: Any) -> None:
        passes.add(torch._C._current_graph_task_id())
        if torch.is_grad_enabled() or (len(passes) > 1 and traits.weights == "flat"):
            raise ShardwrightError(
                f"{traits.spelled} frees the weights during a backward pass, so it cannot run "
                + ("one with create_graph=True." if torch.is_grad_enabled() else "a second through the same graph."),
                "These can: engine='ddp', engine='fairscale', engine='deepspeed' with zero_stage=2.",
            )
        _expect_end()

    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(with_gathered_weights if traits.weights else _expect_end)


class Watch:
    """One engine's gradients. Weights are named by their index."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.nodes: dict[int, Any] = {}  # autograd drops a node, with its hooks, that nobody holds
        self.references: list[weakref.ref[Listener]] = []
        self.order: Lockstep | None = None  # for an engine that reduces gradients in the order they come
        self.running = self.sync = False
        self.held = False  # inside `no_sync()`
        self.arrived: set[int] = set()  # in this pass
        self.used: set[int] = set()  # on this rank, since the last step
        self.filled: set[int] = set()  # may be zeros that the engine put in, where plain PyTorch has None
        self.live: set[int] = set()  # were used for an earlier step, and not set to None since
        self.units: dict[int, float] = {}  # the stored gradient over the sum of the true ones, where it is not 1

    @property
    def listeners(self) -> list[Listener]:
        return [listener for reference in self.references if (listener := reference()) is not None]

    def start(self) -> None:
        for weight in self.engine.weights:
            if weight.index not in self.nodes and (weight.trains or weight.param.requires_grad):
                self.attach(weight, weight.param)

    def attach(self, weight: Weight, leaf: torch.Tensor) -> None:
        reference, index, required = weakref.ref(self), weight.index, leaf.requires_grad

        def arrive(gradients: Any) -> None:
            if (watch := reference()) is not None:
                watch.arrive(index, gradients[0] is not None)

        with torch.inference_mode(False), torch.enable_grad():
            self.nodes[index] = torch.autograd.graph.get_gradient_edge(leaf.requires_grad_(True)).node
            leaf.requires_grad_(required)
        self.nodes[index].register_prehook(arrive)

    def arrive(self, index: int, defined: bool) -> None:
        if not self.running:
            self.begin()
        self.arrived.add(index)
        if defined:
            self.used.add(index)
        if self.order:
            self.order.visit(index, lambda: f"the gradient of {shown(self.engine.weights[index].path)}")

    def begin(self) -> None:
        engine, listeners = self.engine, self.listeners
        self.running, self.arrived = True, set()
        self.sync = not self.held and (not listeners or any(listener.will_step for listener in listeners))
        current.watches.append(self)
        _expect_end()
        self.live = {index for index in self.live if engine.has_gradient(engine.weights[index])}
        if self.order:
            self.order.restart()
        engine.begin_backward(self.sync)
        self.rescale(engine.weights, current.scale or 1.0)

    def end(self) -> None:
        if self.order:
            self.order.visit(-1, lambda: "the end of the backward pass")
        self.filled.update(self.nodes)
        self.engine.end_backward(self.sync, self.arrived)

    def rescale(self, weights: Iterable[Weight], unit: float) -> None:
        """Makes each stored gradient `unit` times the sum of the true ones."""
        if unit == 1 and not self.units:
            return
        by_factor: dict[float, list[Weight]] = {}
        for weight in weights:
            if (before := self.units.pop(weight.index, 1.0)) != unit:
                by_factor.setdefault(unit / before, []).append(weight)
            if unit != 1:
                self.units[weight.index] = unit
        for factor, members in by_factor.items():
            if gradients := self.engine.gradients(members):
                torch._foreach_mul_(gradients, factor)

    def forget(self, weights: list[Weight], set_to_none: bool) -> None:
        """After their gradients were cleared."""
        if self.nodes:
            indexes = {weight.index for weight in weights}
            self.used -= indexes
            if set_to_none:
                self.filled -= indexes
                self.live -= indexes
