"""Searches for the way to split a pair, by running its owner's double as each rank would.

A way is right if, given a rank's part of the columns' outputs, the code gives the row that rank's part of its input.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import Any

import torch
from torch import nn

from shardwright._compat.modules import buffer_table, parameter_table
from shardwright.distributed.sharding import Split
from shardwright.nested import map_tensors, tensors_in
from shardwright.paths import ancestors
from shardwright.planning.doubles.arithmetic import Arithmetic
from shardwright.planning.plan import Region
from shardwright.planning.splits.flow import Flow, noise, replacing_forward
from shardwright.planning.splits.layers import Layer
from shardwright.planning.splits.local import LocalConfig, local_part, look_alike
from shardwright.planning.splits.pairs import Unsplittable
from shardwright.planning.splits.shapes import LocalShapes

_RAISED = 0.25
_MOST_TRIES = 200  # sets of changes to a pair's modules, the smallest first

Sections = tuple[tuple[int, ...], ...]  # of each column's output


class Differs(Unsplittable):
    """The code runs on a rank's part, and computes something else."""


def find_way(pair: Region, flow: Flow, ranks: int) -> Region:
    """Returns the pair as it can be split in training, if that is right in evaluation too, or raises `Unsplittable`."""
    way = _Trial(pair, flow, ranks, training=True).search()
    _Trial(pair, flow, ranks, training=False).check(way)
    return way


class _Trial:
    def __init__(self, pair: Region, flow: Flow, ranks: int, training: bool) -> None:
        self.pair, self.flow, self.ranks, self.training = pair, flow, ranks, training
        self.modules = {fqn: module for fqn, module in flow.modules.items() if pair.owner in ancestors(fqn)}
        self.layers = {fqn: flow.layers[fqn] for fqn in self.modules if fqn in flow.layers}
        self.counts: dict[tuple[str, str], None] = {}  # those that the code reads, and that the ranks could share
        self.inputs: list[torch.Tensor] = []  # of each call of a layer, when nothing is split
        try:
            with ExitStack() as stack:
                for fqn, module in self.modules.items():
                    if self.layers.keys().isdisjoint(ancestors(fqn)):
                        stack.enter_context(self._noting_counts(fqn, module))
                for fqn, layer in self.layers.items():
                    stack.enter_context(replacing_forward(self.modules[fqn], partial(self._whole_layer, layer)))
                self.outputs = self._call()
        except Exception as error:
            raise Unsplittable(f"its module does not run by itself ({type(error).__name__})") from error

    def search(self) -> Region:
        """Returns the way that changes least. If there is none, it raises what the plainest one came to."""
        failures: list[Unsplittable] = []
        for fits_shapes in (False, True):
            for region in islice(self._regions(), _MOST_TRIES):
                for sections in self._sections():
                    way = replace(region, sections=sections, fits_shapes=fits_shapes)
                    try:
                        self.check(way)
                    except Unsplittable as failure:
                        failures = failures or [failure]
                    else:
                        return way
        raise failures[0]

    def check(self, way: Region) -> None:
        for rank in range(self.ranks):
            try:
                self._run_as(rank, way)
            except Differs:
                raise
            except Exception as error:
                raise Unsplittable("the code between the pair's layers fails on a rank's part of the width") from error

    def _regions(self) -> Iterator[Region]:
        params = self.flow.params
        cuts = [
            (fqn, dim)
            for fqn, _ in self.pair.summed
            for dim, size in enumerate(params[fqn].shape)
            if size % self.ranks == 0
        ]
        changes: list[Any] = [*cuts, *self.counts]
        for count in range(len(changes) + 1):
            for chosen in combinations(changes, count):
                dims = dict(cut for cut in cuts if cut in chosen)
                yield replace(
                    self.pair,
                    divided=tuple(each for each in self.counts if each in chosen),
                    summed=tuple((fqn, dims.get(fqn)) for fqn, _ in self.pair.summed),
                )

    def _sections(self) -> Iterator[Sections]:
        """Yields no fusion, and then for each column: two or three equal parts, and queries with smaller keys."""
        widths = [self.layers[fqn].outputs for fqn in self.pair.columns]
        plain = [(width,) for width in widths]
        yield tuple(plain)
        queries = self.layers[self.pair.row].inputs
        for index, width in enumerate(widths if len(widths) < 3 else ()):
            keys = (width - queries) // 2
            for fused in dict.fromkeys([(width // 2,) * 2, (width // 3,) * 3, (queries, keys, keys)]):
                if sum(fused) == width and all(size > 0 and size % self.ranks == 0 for size in fused):
                    yield (*plain[:index], fused, *plain[index + 1 :])

    def _run_as(self, rank: int, region: Region) -> None:
        expected, sections = iter(self.inputs), dict(zip(region.columns, region.sections, strict=True))

        def run_layer(layer: Layer, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            wanted = next(expected)
            if layer.fqn == region.row:
                wanted = wanted.chunk(self.ranks, -1)[rank]
            _require_equal(x, wanted)
            if layer.fqn in sections:
                return local_part(noise(layer, x), Split(-1, sections[layer.fqn]), rank, self.ranks)
            return noise(layer, x)

        with ExitStack() as stack:
            for fqn, layer in self.layers.items():
                stack.enter_context(replacing_forward(self.modules[fqn], partial(run_layer, layer)))
            self._localize(region, rank, stack)
            if region.fits_shapes:
                stack.enter_context(LocalShapes(self.ranks, region.sections))
            outputs = self._call()
        returned = self.flow.returned[region.owner]
        for output, wanted, sources in zip(outputs, self.outputs, returned, strict=True):
            if sources.isdisjoint(region.columns):
                _require_equal(output, wanted)

    def _localize(self, region: Region, rank: int, stack: ExitStack) -> None:
        def put(table: dict[str, Any], name: str, value: Any) -> None:
            stack.callback(table.__setitem__, name, table[name])
            table[name] = value

        for fqn, path in region.divided:
            attributes = vars(self.modules[fqn])
            name, _, setting = path.partition(".")
            if setting:
                count = getattr(attributes[name], setting) // self.ranks
                put(attributes, name, LocalConfig(attributes[name], {setting: count}))
            else:
                put(attributes, name, attributes[name] // self.ranks)
        for fqn, dim in region.summed:
            if dim is not None:
                owner, _, name = fqn.rpartition(".")
                put(parameter_table(self.modules[owner]), name, self.flow.params[fqn].chunk(self.ranks, dim)[rank])

    def _call(self) -> list[torch.Tensor]:
        call = self.flow.calls[self.pair.owner][0]
        args, kwargs = map_tensors((call.args, call.kwargs), torch.clone)
        torch.default_generator.manual_seed(0)
        owner = self.modules[self.pair.owner]
        with ExitStack() as stack:
            stack.enter_context(owner.register_forward_pre_hook(lambda *_: None))  # or torch's encoder layer calls none
            for module in self.modules.values():
                module.training = self.training
                if self.training:
                    _raise_zeros(module, stack)
            if self.training:
                stack.enter_context(Arithmetic())  # in which dropout keeps everything
            return tensors_in(owner(*args, **kwargs))

    def _whole_layer(self, layer: Layer, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.inputs.append(x.clone())
        return noise(layer, x)

    @contextmanager
    def _noting_counts(self, fqn: str, module: nn.Module) -> Iterator[None]:
        def note(name: str, value: Any) -> Any:
            if type(value) is int and value > 0 and value % self.ranks == 0:
                self.counts[fqn, name] = None
            return value

        class Config(LocalConfig):
            def __getattr__(self, name: str) -> Any:
                return note(f"config.{name}", super().__getattr__(name))

        def read(module: nn.Module, name: str) -> Any:
            value = object.__getattribute__(module, name)
            if name not in object.__getattribute__(module, "__dict__"):
                return value
            return Config(value, {}) if name == "config" and not isinstance(value, dict) else note(name, value)

        kind = type(module)
        module.__class__ = look_alike(kind, {"__getattribute__": read})
        try:
            yield
        finally:
            module.__class__ = kind


def _raise_zeros(module: nn.Module, stack: ExitStack) -> None:
    """A coefficient that a schedule raises from 0 would hide the code behind it."""
    for table in (vars(module), buffer_table(module)):
        for name, value in table.items():
            is_scalar = isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() == 1
            if (type(value) is float or is_scalar) and value == 0:
                stack.callback(table.__setitem__, name, value)
                table[name] = value + _RAISED


def _require_equal(actual: Any, expected: torch.Tensor) -> None:
    if actual.shape != expected.shape:
        raise ValueError(f"{tuple(actual.shape)} in place of {tuple(expected.shape)}")
    if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise Differs("the code between the pair's layers mixes features that would lie on different ranks")
