"""Runs torch's operators on ghosts. The meta device gives the results' shapes, once for each kind of call."""

import traceback
from collections.abc import Container, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from shardwright._compat.dispatch import (
    CAST,
    GROUPED_PRODUCT,
    READ_SCALAR,
    DispatchMode,
    Operator,
    storage_identity,
    takes_device,
    writes_to,
)
from shardwright._compat.views import base_of
from shardwright.distributed.device import CPU
from shardwright.nested import map_tensors, tensors_in
from shardwright.paths import display_path
from shardwright.tracing import values
from shardwright.tracing.ghosts import Allocation, Ghost, Layout, Untraceable, ghost_of
from shardwright.tracing.ledger import Ledger

aten = torch.ops.aten
Site = tuple[str, int, int]  # a file, a line and an instruction
_META = torch.device("meta")


class _Result(NamedTuple):
    """One tensor that an operator returns."""

    form: Layout
    source: int | None  # the position, among the tensor arguments, of the one whose storage it shares
    is_source: bool  # it is that argument itself


class _Call(NamedTuple):
    """What an operator does with arguments of given shapes."""

    results: Any  # what it returns, with a `_Result` for each tensor
    written: tuple[int, ...]  # positions among the tensor arguments
    allocates: bool


class Operators(DispatchMode):
    """Inside it every new tensor is a ghost, and those on `device` go into the ledger. No real tensor is written to."""

    def __init__(
        self, ledger: Ledger, device: torch.device, calls: dict[Any, _Call], contrary: Container[Site | None] = ()
    ) -> None:
        super().__init__()
        self.ledger, self.device, self.calls = ledger, device, calls
        self.real: dict[int, tuple[torch.Tensor, Ghost]] = {}
        self.in_backward = False
        self.contrary = contrary  # the places where an unknown scalar is read as true, or as 0
        self.latest_guess: Site | None = None

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(_wraps_ghosts, types)):
            return NotImplemented
        return self.run(operator, args, kwargs or {})

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if "c10d" in operator.namespace:
            raise Untraceable("it communicates with other ranks")
        given: list[torch.Tensor] = []
        key = (operator, self._key(args, given), self._key(tuple(kwargs.items()), given) if kwargs else ())
        inputs = [self._ghost(tensor) for tensor in given]
        call = self.calls.get(key)
        if call is None:
            reads = values.reads_values(operator, args)
            call = None if reads else _infer(operator, args, kwargs, given, inputs)
            if call is None:
                args, kwargs = map_tensors((args, kwargs), self._ghost)
                return self._run_on_host(operator, args, kwargs, inputs, reads)
            self.calls[key] = call
        result = self._build(call.results, given, inputs)
        if call.allocates or call.written:
            written = [inputs[position] for position in call.written]
            values.follow(operator, args, kwargs, inputs, written, result if call.allocates else None)
            self._note(operator, inputs, result)
        return result

    def _ghost(self, tensor: torch.Tensor) -> Ghost:
        if isinstance(tensor, Ghost):
            return tensor
        if id(tensor) not in self.real:
            self.real[id(tensor)] = tensor, ghost_of(tensor, tensor.dtype, tensor.device)
        return self.real[id(tensor)][1]

    def _key(self, items: Any, given: list[torch.Tensor]) -> tuple[Any, ...]:
        key: list[Any] = []
        for item in items:
            if isinstance(item, torch.Tensor):
                given.append(item)
                key.append(self._ghost(item).form)
            elif isinstance(item, (list, tuple)):
                key.append(self._key(item, given))
            else:
                key.append((type(item), item))  # 1, 1.0 and True are equal, and give different dtypes
        return tuple(key)

    def _new(self, form: Layout) -> Ghost:
        return Ghost.make(form, Allocation(self.ledger if form.device.type == self.device.type else None, form.nbytes))

    def _build(self, results: Any, given: list[torch.Tensor], inputs: list[Ghost]) -> Any:
        if not isinstance(results, _Result):
            is_sequence = isinstance(results, (list, tuple))
            return type(results)(self._build(each, given, inputs) for each in results) if is_sequence else results
        form, source, is_source = results
        if source is None:
            return self._new(form)
        ghost = inputs[source]
        if not is_source:
            return Ghost.make(form, ghost.allocation)
        if form != ghost.form:
            if form.nbytes != ghost.form.nbytes:  # as an empty `out=` is resized
                ghost.allocation = self._new(form).allocation
            ghost.become(form)
        return given[source]

    def _note(self, operator: Operator, inputs: list[Ghost], result: Any) -> None:
        if operator is CAST and inputs[0].allocation.is_narrowable and result.allocation.entry:
            result.allocation.entry.is_cast = True
        # Autograd adds a second gradient in place to a first that is no view, but not if that is of a subclass.
        sums_gradients = operator is aten.add.Tensor and self.in_backward and not torch.is_grad_enabled()
        if sums_gradients and inputs[0].form == result.form and base_of(inputs[0]) is None:
            self.ledger.replaceable = inputs[0].allocation.entry

    def _run_on_host(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Ghost], reads: bool
    ) -> Any:
        """Runs an operator that the meta device cannot. If it `reads`, its result or its shape depends on values."""
        if operator is aten.index.Tensor:  # only the masks' values matter, and what they select from may be large
            return self.run(operator, (args[0], list(self._positions(args[1]))), {})
        site = site_among(traceback.walk_stack(None)) if operator is READ_SCALAR else None
        is_made_up = any(each.allocation.values is None or each.allocation.is_made_up for each in inputs)
        if is_made_up and reads:
            where = display_path(self.ledger.running[-1] if self.ledger.running else "")
            self.ledger.made_up.setdefault(where)
            self.latest_guess = site

        def as_ghost(value: torch.Tensor) -> Ghost:
            ghost = self._new(Layout.dense(value.shape, value.dtype, inputs[0].device))
            ghost.learn(value)
            ghost.allocation.is_made_up = is_made_up
            return ghost

        return map_tensors(values.compute(operator, args, kwargs, site in self.contrary), as_ghost)

    def _positions(self, indexes: list[Any]) -> Iterator[Any]:
        for index in indexes:
            if values.is_mask(index):
                found = self.run(aten.nonzero.default, (index,), {})
                yield from self.run(aten.unbind.int, (found, 1), {})
            else:
                yield index


def _wraps_ghosts(kind: type) -> bool:
    """Whether it is a tensor class of the transforms', whose operators on its parts then come to the mode."""
    return kind.__module__.startswith("shardwright.transforms.")


def site_among(frames: Iterable[tuple[FrameType, int]]) -> Site | None:
    """Returns the first that is the model's own code."""
    for frame, line in frames:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "shardwright", "contextlib"):
            return frame.f_code.co_filename, line, frame.f_lasti
    return None


def _infer(
    operator: Operator, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor], inputs: list[Ghost]
) -> _Call | None:
    """Returns None for one of torch's operators that has no meta kernel."""
    changed = set(map(id, tensors_in(writes_to(operator, args, kwargs))))
    written = tuple(position for position, tensor in enumerate(given) if id(tensor) in changed)
    metas = [ghost.form.over(torch.UntypedStorage(ghost.form.nbytes, device=_META)) for ghost in inputs]
    try:
        returned = _run_on_meta(operator, args, kwargs, metas)
    except Untraceable:
        if operator.namespace == "aten" and not written and inputs:
            return None
        raise
    if any(tensor.layout != torch.strided for tensor in tensors_in(returned)):
        raise Untraceable("it makes a sparse tensor")
    sources = {storage_identity(meta): position for position, meta in enumerate(metas)}
    device = _device_of(kwargs.get("device"), inputs)

    def describe(tensor: torch.Tensor) -> Any:
        source = sources.get(storage_identity(tensor))
        return _Result(
            Layout.of(tensor, device if source is None else inputs[source].device), source, source in written
        )

    allocates = any(storage_identity(tensor) not in sources for tensor in tensors_in(returned))
    results = map_tensors(returned, describe)
    return _Call(results, () if torch.Tag.inplace_view in operator.tags else written, allocates)


def _run_on_meta(operator: Operator, args: Any, kwargs: dict[str, Any], metas: list[torch.Tensor]) -> Any:
    in_order = iter(metas)
    args, kwargs = map_tensors((args, kwargs), lambda _: next(in_order))
    kwargs = {name: None if name in ("pin_memory", "generator") else value for name, value in kwargs.items()}
    if operator is GROUPED_PRODUCT:
        return _grouped_product(*args, **kwargs)
    try:
        return operator(*args, **({**kwargs, "device": _META} if takes_device(operator) else kwargs))
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or "fake impl" in str(error):
            raise Untraceable(f"{operator} does not run on the meta device") from error
        raise


def _grouped_product(a: torch.Tensor, b: torch.Tensor, offs: Any = None, *_: Any, **__: Any) -> torch.Tensor:
    """That of experts. Its meta kernel takes bf16 alone, unlike the real ones."""
    groups = () if a.dim() != b.dim() else (len(a) if a.dim() == 3 else len(offs),)
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])


def _device_of(asked: torch.device | None, inputs: list[Ghost]) -> torch.device:
    if asked is None:
        return next((ghost.device for ghost in inputs if ghost.device != CPU), CPU)
    if asked.index is None and asked.type not in ("cpu", "meta"):
        return torch.device(asked.type, torch.accelerator.current_device_index())
    return asked
