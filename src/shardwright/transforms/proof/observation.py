"""Runs a double forward once, to see which of its blocks are of one kind and which settings meet the sequence's length.

Two blocks are of one *kind* if they have the same modules, shapes and settings, get the same arguments, and run the
same operators. The proof runs one block of each kind, and the others pass their input on.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.dispatch import READ_SCALAR, Operator
from shardwright.nested import map_tensors, tensors_in
from shardwright.paths import join
from shardwright.planning.doubles import Double, running
from shardwright.planning.doubles.arithmetic import Arithmetic
from shardwright.planning.doubles.probes import Probe
from shardwright.planning.plan import ModelPlan

aten = torch.ops.aten
Setting = tuple[str, int]  # the name and value of an integer attribute, such as a window or a capacity
_COMPARISONS = (aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar)
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)
_SIMPLE = (type(None), bool, int, float, str)


@dataclass(frozen=True, kw_only=True)
class SampleCall:
    block: nn.Module  # of a double
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@dataclass(kw_only=True)
class Observation:
    calls: dict[str, SampleCall] = field(default_factory=dict)  # the first of each block that ran, by its FQN
    first_of_kind: dict[str, str] = field(default_factory=dict)  # by each of those FQNs
    limits: list[Setting] = field(default_factory=list)  # larger than the probe, which has therefore not reached them

    def repeats(self) -> dict[str, Any]:
        """Returns the outputs of the blocks that can be left out: a tensor like the input, in whatever container."""
        found = {}
        for fqn, call in self.calls.items():
            hidden, outputs = first_float((call.args, call.kwargs)), tensors_in(call.output)
            is_like_input = hidden is not None and [each.shape for each in outputs] == [hidden.shape]
            if is_like_input and self.first_of_kind[fqn] != fqn:
                found[fqn] = call.output
        return found


def first_float(value: Any) -> torch.Tensor | None:
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)


def pass_on(like: Any, *args: Any, **kwargs: Any) -> Any:
    """The forward of a block that is left out."""
    hidden: Any = first_float((args, kwargs))
    return map_tensors(like, lambda _: hidden)


def observe(model: ModelPlan, entry: str, probe: Probe, device: torch.device, portable: bool) -> Observation:
    """Raises what the double does. `entry` is the FQN of the module to call."""
    result, watcher = Observation(), _Watcher(probe.length)
    double = Double(model, device, portable=portable, setting=watcher.watched)
    modules = double.plan.survey.by_fqn

    def leave(fqn: str, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        watcher.block = None
        result.calls.setdefault(fqn, SampleCall(block=block, args=args, kwargs=kwargs, output=output))

    for fqn in model.blocks:
        modules[fqn].register_forward_pre_hook(partial(watcher.enter, fqn), prepend=True)
        modules[fqn].register_forward_hook(partial(leave, fqn), with_kwargs=True)
    args, kwargs = probe.on(device)
    with running(device, watcher), torch.no_grad():
        output = modules[entry](*args, **kwargs)
    if any(tensor.is_floating_point() and bool(tensor.isnan().any()) for tensor in tensors_in(output)):
        raise FloatingPointError("its output is not a number")

    firsts: dict[Hashable, str] = {}
    structures = _structures(model, list(result.calls))
    for fqn, call in result.calls.items():
        kind = structures[fqn], _arguments(call), watcher.operators_of(fqn)
        result.first_of_kind[fqn] = firsts.setdefault(kind, fqn)
    sizes = {size for info in model.tensors for size in info.shape}  # a count of experts is compared with tensors too
    compared = [each for each in watcher.settings if each[1] in (watcher.bounds - sizes) | watcher.periods]
    result.limits = list(dict.fromkeys([*watcher.met, *compared]))
    return result


def _structures(model: ModelPlan, blocks: list[str]) -> dict[str, Hashable]:
    """Describes each block's modules. A setting that numbers the blocks shows in their operators, if it matters."""
    facts: dict[str, dict[str, Any]] = {}
    for fqn in blocks:
        facts[fqn] = {}
        for path, module in model.survey.by_fqn[fqn].named_modules():
            tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            shapes = tuple((tensor.shape, tensor.requires_grad) for tensor in tensors)
            facts[fqn][path] = type(module), shapes, model.styles.get(join(fqn, path))
            facts[fqn] |= {f"{path}:{name}": value for name, value in vars(module).items() if _is_simple(value)}
    offsets: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for fqn in blocks:
        parent, _, index = fqn.rpartition(".")
        for name, value in facts[fqn].items():
            offsets[parent, name].append(value - int(index) if type(value) is int and index.isdecimal() else None)
    numbering = {key for key, found in offsets.items() if len(found) > 1 and set(found) in ({0}, {1})}
    return {
        fqn: tuple(fact for fact in facts[fqn].items() if (fqn.rpartition(".")[0], fact[0]) not in numbering)
        for fqn in blocks
    }


def _is_simple(value: Any) -> bool:
    return isinstance(value, _SIMPLE) or (isinstance(value, tuple) and all(map(_is_simple, value)))


def _arguments(call: SampleCall) -> Hashable:
    """Masks are told apart by identity, since a window that is longer than the probe does not show in their values."""
    tensors = tensors_in((call.args, call.kwargs))
    simple = tuple(item for item in (*enumerate(call.args), *call.kwargs.items()) if _is_simple(item[1]))
    return simple, tuple(each.shape if each.is_floating_point() else id(each) for each in tensors)


class _Watcher(Arithmetic):
    """Notes each block's operators, and the settings that are compared with the length or with a tensor of counts."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.block: str | None = None
        self.operators: dict[str, set[tuple[Operator, str]]] = defaultdict(set)
        self.settings: dict[Setting, None] = {}  # ordered sets
        self.met: dict[Setting, None] = {}
        self.bounds: set[int] = set()
        self.counting: set[str] = set()  # the blocks that have numbered their tokens
        self.periods: set[int] = set()  # what those then divide by

    def enter(self, fqn: str, *_: Any) -> None:
        self.block = fqn

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.block is not None:
            numbers = [each for each in args if _is_simple(tuple(each) if type(each) is list else each)]
            self.operators[self.block].add((operator, repr(numbers)))
            if operator in _COMPARISONS:
                self.bounds.add(args[1])
            if operator.overloadpacket is aten.arange and self.length in args:
                self.counting.add(self.block)
            if operator.overloadpacket in _DIVISIONS and self.block in self.counting and isinstance(args[1], int):
                self.periods.add(args[1])
        return super().run(operator, args, kwargs)

    def operators_of(self, fqn: str) -> Hashable:
        """Where sizes depend on values, as in routing, they do not tell kinds apart."""
        names = frozenset(operator for operator, _ in self.operators[fqn])
        reads_values = READ_SCALAR in names or any(torch.Tag.dynamic_output_shape in each.tags for each in names)
        return names if reads_values else frozenset(self.operators[fqn])

    def watched(self, name: str, value: int) -> int:
        if value < self.length:
            return value
        self.settings[name, value] = None
        return _Watched(value, partial(self._note, (name, value)))

    def _note(self, setting: Setting, other: Any) -> None:
        if type(other) is int and abs(other - self.length) <= 1:
            self.met[setting] = None


def _noting(name: str) -> Callable[[Any, Any], Any]:
    def method(self: "_Watched", other: Any) -> Any:
        self.note(other)
        return getattr(int, name)(self, other)

    return method


class _Watched(int):
    """An integer that tells what it is compared with, or divides."""

    note: Callable[[Any], None]

    def __new__(cls, value: int, note: Callable[[Any], None] = lambda other: None) -> "_Watched":
        self = super().__new__(cls, value)
        self.note = note
        return self

    __lt__, __le__, __gt__, __ge__ = map(_noting, ("__lt__", "__le__", "__gt__", "__ge__"))
    __rfloordiv__, __rtruediv__, __rmod__ = map(_noting, ("__rfloordiv__", "__rtruediv__", "__rmod__"))
