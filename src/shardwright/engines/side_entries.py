"""Gathers a module's weights for a backward pass that enters the module elsewhere than at its output.

Engines gather when a gradient reaches a module's output. A loss on a tensor from inside, which the module or a forward
hook has kept, goes round that: a *side entry*. Each call of a module is recorded as a *span*, the range of numbers of
the autograd nodes that it has made. Before a backward pass, the graph is followed from the loss, leaping over a module
that is entered at its output, so without side entries only the few nodes between the modules are visited.
"""

import functools
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from shardwright._compat.autograd import in_backward
from shardwright._compat.backward_roots import before_every_backward
from shardwright._compat.graph import next_node_number, number_of
from shardwright.engines.base import Engine
from shardwright.nested import tensors_in

_INPUTS = "shardwright inputs"  # in the metadata of an output's node: the nodes of the module's inputs
_KEPT_CALLS = 64  # of each module, for graphs that may still get a backward pass
_END = attrgetter("end")

_watchers: "weakref.WeakSet[SideEntries]" = weakref.WeakSet()


@dataclass(eq=False, slots=True)
class Span:
    module: nn.Module
    start: int
    end: int  # the first number after it
    outputs: list[int]
    parent: "Span | None" = None
    passes: int = 0  # that have come through it
    was_entered_aside: bool = False

    def holds(self, inner: "Span | None") -> bool:
        return inner is not None and self.start <= inner.start and inner.end <= self.end


class SideEntries:
    """Watches the modules that one engine gathers. `gather` readies one of them for its backward."""

    def __init__(self, engine: Engine, modules: Iterable[nn.Module], gather: Callable[[nn.Module], None]) -> None:
        self.engine, self.gather = engine, gather
        self.starts = dict.fromkeys(modules, 0)  # of each one's latest call
        self.spans: list[Span] = []  # by their ends, so each comes after those inside it
        self.called: set[nn.Module] = set()  # since the last backward pass
        self.kept = max(_KEPT_CALLS * len(self.starts), 1024)
        for module in self.starts:  # behind the engine's own hooks
            module.register_forward_pre_hook(self._begin)
            module.register_forward_hook(self._end, with_kwargs=True)
        _watchers.add(self)
        _watch_backward_passes()

    @torch.compiler.disable
    def _begin(self, module: nn.Module, _args: Any) -> None:
        self.starts[module] = next_node_number()

    @torch.compiler.disable
    def _end(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        start, end, spans = self.starts[module], next_node_number(), self.spans
        if start == end or in_backward():
            return
        if spans and end < spans[-1].end:  # another thread's numbers
            spans.clear()
        outputs = {number: node for node in _nodes_in(output) if (number := number_of(node)) >= start}
        span, inside = Span(module=module, start=start, end=end, outputs=list(outputs)), len(spans)
        while inside and spans[inside - 1].start >= start:
            inside -= 1
            spans[inside].parent = spans[inside].parent or span
        if inside == len(spans):
            # A second call may go on from what the first has left in an object, such as a cache of keys and values.
            inputs = _nodes_in((args, kwargs) if kwargs else args, objects=module in self.called)
            self.called.add(module)
            # An input that was changed in place is no older than the output, and might be its very node.
            if all(number_of(node) < start for node in inputs):
                for node in outputs.values():
                    node.metadata[_INPUTS] = inputs  # type: ignore[index]
        spans.append(span)
        if len(spans) > 2 * self.kept:
            del spans[: self.kept]

    def innermost(self, number: int) -> Span | None:
        index = bisect_right(self.spans, number, key=_END)
        span = self.spans[index] if index < len(self.spans) else None
        while span is not None and span.start > number:
            span = span.parent
        return span

    def hook_entries(self, roots: list[Node]) -> None:
        """Follows the graph, and hooks each node at which it comes into a span from the side."""
        pending: list[tuple[Node, Span | None]] = [(node, None) for node in roots]  # each with the span it is used in
        self.called.clear()
        followed: set[Node] = set()
        entered: set[Span] = set()
        while pending:
            node, user = pending.pop()
            number = number_of(node)
            if number < self.spans[0].start:
                continue
            span = innermost = self.innermost(number)
            while span is not None and not span.holds(user):
                if span not in entered:
                    entered.add(span)
                    span.passes += 1
                if number not in span.outputs or (span.was_entered_aside and span.passes > 1):
                    span.was_entered_aside = True
                    node.register_prehook(functools.partial(self._enter, span.module, span.passes > 1))
                span = span.parent
            if node in followed:
                continue
            followed.add(node)
            inputs = None
            if innermost is not None and number in innermost.outputs:
                inputs = node.metadata.get(_INPUTS)  # type: ignore[attr-defined]
            if inputs is None:
                inputs = [child for child, _ in node.next_functions if child is not None]
            pending += [(child, innermost) for child in inputs]

    def _enter(self, module: nn.Module, again: bool, _gradients: Any) -> None:
        self.engine.gradient_state.reach(again)
        self.gather(module)


def _nodes_in(value: Any, objects: bool = False) -> list[Node]:
    tensors = [value] if type(value) is torch.Tensor else tensors_in(value, objects)
    return [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]


@functools.cache
def _watch_backward_passes() -> None:
    before_every_backward(_hook_entries)


def _hook_entries(roots: list[Node]) -> None:
    if _watchers and not in_backward():  # an inner pass is reentrant checkpointing's, which starts at an output
        for watcher in _watchers:
            if watcher.spans:
                watcher.hook_entries(roots)
