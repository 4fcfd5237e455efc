"""Follows values through one call of a double, whose linear layers only return noise.

A tensor's *sources* are the linear layers, parameters and inputs that it was computed from, with no layer in between.
"""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright._compat.dispatch import real_tensors
from shardwright._compat.modules import parameter_table
from shardwright._compat.subclasses import name_of
from shardwright._compat.tensors import version_of
from shardwright.nested import tensors_in
from shardwright.planning.splits.layers import Layer

Sources = frozenset[str]

INPUT = "<input>"
_READ_ONLY_THE_FIRST = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_RESHAPES = frozenset({"view", "reshape", "unflatten"})


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def noise(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    """Returns what stands for the layer's output, which is the same at each call."""
    generator = torch.Generator().manual_seed(zlib.crc32(layer.fqn.encode()))
    with real_tensors():  # a trial makes the model's own draws constant
        return torch.randn(*x.shape[:-1], layer.outputs, generator=generator, dtype=torch.float32)


@contextmanager
def replacing_forward(module: nn.Module, forward: Any) -> Iterator[None]:
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]


class Flow(TorchFunctionMode):
    """What one call has shown. All names are FQNs."""

    def __init__(
        self, modules: dict[str, nn.Module], layers: dict[str, Layer], params: dict[str, torch.Tensor]
    ) -> None:
        super().__init__()
        self.modules, self.layers, self.params = modules, layers, params
        self.calls: dict[str, list[Call]] = {}
        self.returned: dict[str, list[Sources]] = {}  # of each tensor that a module has returned
        self.inputs: dict[str, Sources] = {}  # of each layer, in the order of their first calls
        self.kept: set[str] = set()  # the sources of what the call returns, or leaves in an attribute
        self.meetings: set[frozenset[Sources]] = set()  # the operands of each operator that has several
        self.events: list[tuple[str, Sources]] = []  # a layer is entered or left, or an operator draws
        self.head_counts: set[tuple[Sources, tuple[int, ...]]] = set()  # the dimensions that a width is cut into
        self.read: set[str] = set()  # the parameters that operators take, but for an embedding's own lookup
        self._sources: WeakKeyDictionary[torch.UntypedStorage, Sources] = WeakKeyDictionary()
        self._names = {id(param): fqn for fqn, param in params.items()}
        self._outputs: dict[str, tuple[torch.Tensor, int]] = {}
        self._running: list[nn.Module] = []
        self._is_paused = False

    def follow(self, module: nn.Module, call: Call) -> None:
        for fqn, param in self.params.items():
            self._add(param, frozenset({fqn}))
        for tensor in tensors_in((call.args, call.kwargs)):
            if tensor.is_floating_point():
                self._add(tensor, frozenset({INPUT}))
        inside = set(module.modules())
        with ExitStack() as stack:
            for fqn, inner in self.modules.items():
                if inner not in inside:
                    continue
                stack.enter_context(inner.register_forward_pre_hook(partial(self._enter, fqn), with_kwargs=True))
                stack.enter_context(inner.register_forward_hook(partial(self._leave, fqn)))
                if fqn in self.layers:
                    stack.enter_context(replacing_forward(inner, partial(self._run_layer, self.layers[fqn])))
            with self:
                output = module(*call.args, **call.kwargs)
        attributes = [
            value for inner in inside for value in vars(inner).values() if value is not parameter_table(inner)
        ]
        self.kept = set(self._sources_of(tensors_in((output, attributes))))

    def is_overwritten(self, fqn: str) -> bool:
        """Whether the model has changed the layer's output in place."""
        return fqn in self._outputs and version_of(self._outputs[fqn][0]) != self._outputs[fqn][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if self._is_paused:
            return function(*args, **(kwargs or {}))
        stream = torch.get_rng_state()
        result = function(*args, **(kwargs or {}))
        results = [args[0]] if name == "__setitem__" else tensors_in(result)
        if not results and name not in ("item", "tolist"):
            return result
        operands = tensors_in(args[:1] if name in _READ_ONLY_THE_FIRST else (args, kwargs))
        sources = self._sources_of(operands)
        if not torch.equal(stream, torch.get_rng_state()):
            self.events.append(("draw", sources))
        if name.startswith("new_") or name.endswith("_like"):
            return result
        if not results:  # the model's code decides something by it
            self.inputs[INPUT] = self.inputs.get(INPUT, frozenset()) | sources
        self._note_operands(operands)
        if name in _RESHAPES:
            leading, shape = operands[0].shape[:-1], results[0].shape
            if len(shape) > len(leading) + 1 and shape[: len(leading)] == leading:
                self.head_counts.add((sources, tuple(shape[len(leading) : -1])))
        for tensor in results:
            self._add(tensor, sources)
        return result

    def _note_operands(self, operands: list[torch.Tensor]) -> None:
        if not isinstance(self._running[-1], nn.Embedding):
            self.read.update(self._names[id(each)] for each in operands if id(each) in self._names)
        met = frozenset(self._sources_of([each]) for each in operands if each.is_floating_point()) - {frozenset()}
        if len(met) > 1:
            self.meetings.add(met)

    def _enter(self, fqn: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(module)
        self.calls.setdefault(fqn, []).append(Call(args, dict(kwargs)))

    def _leave(self, fqn: str, _module: nn.Module, _args: Any, output: Any) -> None:
        self._running.pop()
        with self._paused():
            self.returned[fqn] = [self._sources_of([each]) for each in tensors_in(output)]

    def _run_layer(self, layer: Layer, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        with self._paused():
            if x.shape[-1] != layer.inputs or not x.is_floating_point():
                raise ValueError(f"{layer.fqn} cannot take {x.dtype} of shape {tuple(x.shape)}")
            sources, itself = self._sources_of([x]), frozenset({layer.fqn})
            self.inputs[layer.fqn] = self.inputs.get(layer.fqn, frozenset()) | sources
            self.events.append(("enter", itself))
            if layer.has_dropout:
                self.events.append(("draw", sources))
            self.events.append(("leave", itself))
            output = noise(layer, x)
            self._add(output, itself)
            self._outputs[layer.fqn] = output, version_of(output)
            return output

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _sources_of(self, tensors: list[torch.Tensor]) -> Sources:
        dense = [each for each in tensors if each.layout == torch.strided]
        return frozenset().union(*(self._sources.get(each.untyped_storage(), ()) for each in dense))

    def _add(self, tensor: torch.Tensor, sources: Sources) -> None:
        """Sources belong to the memory, so that a write to a view reaches its base."""
        if sources and tensor.layout == torch.strided:
            self._sources[tensor.untyped_storage()] = self._sources_of([tensor]) | sources
