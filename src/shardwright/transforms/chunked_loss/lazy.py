"""Logits that record what the model does to them, until a loss consumes them.

An operator that picks or rearranges rows is applied at once to the hidden states. One that works inside each row joins
the record. One that leaves little of each row, as cross-entropy does, runs the record in chunks. Any other is refused.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from shardwright._compat.subclasses import name_of
from shardwright.errors import ShardwrightError
from shardwright.transforms.chunked_loss.absent import ARITHMETIC, AbsentLogits, NoTensor, first_of, unchunkable
from shardwright.transforms.chunked_loss.chunks import Splitting, each_row, sum_of_rows
from shardwright.transforms.chunked_loss.record import Leaf, Node, leaves_of, operation, with_tensors

_ALL = slice(None)


@dataclass(eq=False)
class Recording:
    """One call of a model that was given labels."""

    model: str
    splitting: Splitting | None = None
    logits: list["LazyLogits"] = field(default_factory=list)
    is_consumed: bool = False

    def end(self) -> None:
        """Has the logits let go of their tensors, and say why they are absent, wherever the model has put them."""
        for logits in self.logits:
            vars(logits).clear()
            logits.__class__ = AbsentLogits  # type: ignore[assignment]
        self.logits = []


class LazyLogits(NoTensor):
    """Has a tensor's shape, dtype and device, and no values."""

    def __init__(self, recording: Recording, node: Node, empty: torch.Tensor, axis: int | None = None) -> None:
        self.recording, self.node = recording, node
        self.empty = empty  # a matrix without rows, of the logits' width, dtype and device
        self.leading = tuple(next(leaf for leaf in leaves_of(node) if leaf.has_rows).tensor.shape[:-1])
        self.axis = len(self.leading) if axis is None else axis  # of the classes
        self.has_views = False
        self.dtype, self.device, self.width = empty.dtype, empty.device, empty.shape[1]
        self.shape = torch.Size((*self.leading[: self.axis], self.width, *self.leading[self.axis :]))
        self.ndim = len(self.shape)
        self.requires_grad = torch.is_grad_enabled() and any(leaf.tensor.requires_grad for leaf in leaves_of(node))
        recording.logits.append(self)

    def refusal(self, use: str) -> ShardwrightError:
        cause = f"it applies `{use}` to its logits in a way that needs them whole"
        return unchunkable(self.recording.model, cause, "Do that only where the model is given no labels")

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    def is_contiguous(self) -> bool:
        return True

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in _RULES and hasattr(torch.Tensor, name):
            return partial(_dispatch, getattr(torch.Tensor, name), self)
        return super().__getattr__(name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(function, *args, **(kwargs or {}))


class _NeedsWhole(Exception):
    """A rule cannot follow its operator with these arguments."""


def _require(condition: object) -> None:
    if not condition:
        raise _NeedsWhole


@torch.compiler.disable
def _dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    logits, name = first_of(LazyLogits, (args, kwargs)), name_of(function)
    if args and args[0] is not logits and _RULES.get(name) is not _elementwise:
        raise logits.refusal(name)
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    try:
        _require(name in _RULES and kwargs.get("out") is None and not kwargs.get("inplace"))
        _require(logits.axis == len(logits.leading) or _RULES[name] in (_loss, _permute, _same))
        return _RULES[name](function, *args, **kwargs)
    except _NeedsWhole:
        raise logits.refusal(name) from None


# Inside each row


def _record(function: Any, logits: LazyLogits, /, *args: Any, **kwargs: Any) -> LazyLogits:
    """Adds a function of matrices to the record. Running it on no rows gives its result's width, dtype and device."""
    empties: dict[Node, torch.Tensor] = {}

    def as_node(value: Any) -> Any:
        if isinstance(value, LazyLogits):
            _require(value.leading == logits.leading and value.axis == logits.axis)
            empties[value.node] = value.empty
            return value.node
        if isinstance(value, torch.Tensor):
            leaf = _leaf(value, logits)
            empties[leaf] = value.new_empty(0, value.shape[-1]) if leaf.has_rows else leaf.tensor.detach()
            return leaf
        return value

    node = operation(function, logits.device, *map(as_node, args), **{k: as_node(v) for k, v in kwargs.items()})
    with torch.no_grad():
        empty = node.run(empties.__getitem__)
    if empty is logits.empty:  # as after a cast to the dtype that they have
        return logits
    return LazyLogits(logits.recording, replace(node, in_fp16=node.in_fp16 or empty.dtype == torch.float16), empty)


def _leaf(tensor: torch.Tensor, logits: LazyLogits) -> Leaf:
    """The tensor is copied, since the model may change it or an engine free it before the loss is computed."""
    _require(tensor.dim() <= logits.ndim)
    if math.prod(tensor.shape[:-1]) == 1:
        return Leaf(tensor.reshape(tensor.shape[-1:]).clone(), has_rows=False)
    _require(all(size in (1, full) for size, full in zip(tensor.shape[-2::-1], logits.leading[::-1], strict=False)))
    return Leaf(tensor.clone().expand(*logits.leading, -1), has_rows=True)


def _elementwise(function: Any, *args: Any, **kwargs: Any) -> LazyLogits:
    return _record(function, first_of(LazyLogits, (args, kwargs)), *args, **kwargs)


def _convert(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    _require(first_of(LazyLogits, (args, kwargs)) is None and (args or kwargs))
    like = function(logits.empty, *args, **kwargs)
    return _record(torch.Tensor.to, logits, logits, like.device, like.dtype)


def _same(function: Any, logits: LazyLogits, **_: Any) -> LazyLogits:
    return logits


def _in_place(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    def on_copy(matrix: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        matrix = matrix.clone()
        function(matrix, *args, **kwargs)
        return matrix

    _require(not logits.has_views and (torch.is_grad_enabled() or not logits.requires_grad))
    result = _record(on_copy, logits, logits, *args, **kwargs)
    logits.node, logits.requires_grad = result.node, result.requires_grad
    return logits


def _detach(function: Any, logits: LazyLogits) -> LazyLogits:
    return _view_of(logits, _record(function, logits, logits))


def _set_classes(function: Any, logits: LazyLogits, index: Any, value: Any) -> None:
    """Follows `logits[..., classes] = number`."""
    rows, classes = _split_index(logits, index)
    _require(all(each is _ALL or (isinstance(each, slice) and each == _ALL) for each in rows))
    _require(isinstance(value, (int, float)))

    def assign(matrix: torch.Tensor) -> None:
        matrix[:, classes] = value

    _in_place(assign, logits)


def _is_last(logits: LazyLogits, dim: Any) -> bool:
    return isinstance(dim, int) and dim in (-1, logits.ndim - 1)


def _normalize(function: Any, logits: LazyLogits, dim: Any = None, dtype: Any = None, **_: Any) -> LazyLogits:
    _require(_is_last(logits, dim))
    return _record(function, logits, logits, dim=-1, dtype=dtype)


# Picking and rearranging rows


def _view_of(logits: LazyLogits, view: LazyLogits) -> LazyLogits:
    logits.has_views = view.has_views = True  # an edit of one would not reach the other
    return view


def _on_rows(logits: LazyLogits, change: Callable[[torch.Tensor], torch.Tensor], axis: int | None = None) -> LazyLogits:
    tensors = {leaf: change(leaf.tensor) for leaf in leaves_of(logits.node) if leaf.has_rows}
    return _view_of(logits, LazyLogits(logits.recording, with_tensors(logits.node, tensors), logits.empty, axis))


def _reshape(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    shape = function(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args, **kwargs).shape
    _require(shape[-1:] == (logits.width,) and first_of(torch.dtype, (args, kwargs)) is None)
    return _on_rows(logits, lambda tensor: tensor.reshape(*shape[:-1], tensor.shape[-1]))


def _permute(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    numbered = torch.empty([dim + 1 for dim in range(logits.ndim)], device="meta")  # each size names its dimension
    order = [size - 1 for size in function(numbered, *args, **kwargs).shape]
    rows = [dim - (dim > logits.axis) for dim in order if dim != logits.axis]
    return _on_rows(logits, lambda tensor: tensor.permute(*rows, len(rows)), order.index(logits.axis))


def _split_index(logits: LazyLogits, index: Any) -> tuple[tuple[Any, ...], Any]:
    """Returns what an index picks of the rows, and of the classes."""

    def dims(item: Any) -> int:
        _require(not isinstance(item, (bool, LazyLogits)))
        if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.dim()
        return 0 if item is None or item is Ellipsis else 1

    items = list(index) if isinstance(index, tuple) else [index]
    at = next((position for position, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [_ALL] * (logits.ndim - sum(map(dims, items)))
    _require(dims(items[-1]) == 1)
    return tuple(items[:-1]), items[-1]


def _index(function: Any, logits: LazyLogits, index: Any) -> LazyLogits:
    rows, classes = _split_index(logits, index)
    _require(isinstance(classes, slice))
    picked = _on_rows(logits, lambda tensor: tensor[(*rows, _ALL)])
    return picked if classes == _ALL else _view_of(picked, _record(function, picked, picked, (_ALL, classes)))


# Consuming them


def _per_row(logits: LazyLogits, node: Node) -> torch.Tensor:
    result = each_row(node, logits.width, logits.recording.splitting)
    return result.reshape((*logits.leading, *result.shape[1:]))


def _reduce(function: Any, logits: LazyLogits, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> torch.Tensor:
    _require(_is_last(logits, dim))
    return _per_row(logits, operation(function, logits.device, logits.node, dim=-1, keepdim=keepdim, **kwargs))


def _gather(function: Any, logits: LazyLogits, dim: Any, index: torch.Tensor) -> torch.Tensor:
    _require(_is_last(logits, dim) and index.shape[:-1] == logits.leading)
    logits.recording.is_consumed = True
    return _per_row(logits, operation(function, logits.device, logits.node, -1, Leaf(index, has_rows=True)))


def _loss(
    function: Any,
    logits: LazyLogits,
    target: Any,
    weight: torch.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    **others: Any,
) -> torch.Tensor:
    """Follows `F.cross_entropy` and `F.nll_loss`, which pass all but their first two arguments by name."""
    _require(isinstance(target, torch.Tensor) and logits.axis == 1 and reduction in ("none", "mean", "sum"))
    _require(others.get("size_average") is None and others.get("reduce") is None)
    is_soft = target.is_floating_point()  # a probability for each class
    if target.shape != (logits.shape if is_soft else logits.leading):
        raise ValueError(f"Expected a target for logits of shape {tuple(logits.shape)}, got {tuple(target.shape)}.")

    def losses(matrix: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        targets = targets if is_soft else targets[:, 0]
        return function(matrix, targets, weight, ignore_index=ignore_index, reduction="none", **others)

    rows = target.movedim(1, -1) if is_soft else target.unsqueeze(-1)
    node = operation(losses, logits.device, logits.node, Leaf(rows, has_rows=True))
    logits.recording.is_consumed = True
    if reduction == "none":
        return _per_row(logits, node)
    with torch.no_grad():
        dtype = losses(logits.empty, rows.new_empty(0, rows.shape[-1])).dtype
    total = sum_of_rows(node, logits.width, logits.recording.splitting)
    if is_soft:
        return (total / math.prod(logits.leading) if reduction == "mean" else total).to(dtype)
    counted = target != ignore_index
    # Without any label the loss may be 0 / 0. torch's gradients are zero even then, and so must these be.
    total = torch.where(counted.any(), total, 0.0)
    if reduction == "mean":
        total = total / (counted if weight is None else weight[target * counted].to(total.dtype) * counted).sum()
    return total.to(dtype)


def project(recording: Recording, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> LazyLogits:
    """Follows `F.linear`. Autocast's casts are made here, once for all chunks."""
    empty = F.linear(hidden.new_empty(0, 1), weight.new_empty(1, 1)).detach()  # which raises where dtypes differ
    operands = [each if each is None else each.to(empty.dtype).view_as(each) for each in (hidden, weight, bias)]
    leaves = [each if each is None else Leaf(each, has_rows=not index) for index, each in enumerate(operands)]
    return LazyLogits(recording, operation(F.linear, hidden.device, *leaves), empty.new_empty(0, weight.shape[0]))


_EDITS = "add sub mul div true_divide neg pow tanh sigmoid exp log abs clamp clip clamp_min clamp_max masked_fill"
_OTHERS = "nan_to_num square sqrt rsqrt minimum maximum where softplus softsign hardtanh relu silu gelu clone"
_BINARY = [f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r")]
_AUGMENTED = [f"__i{name}__" for name in ARITHMETIC]
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(f"{_EDITS} {_OTHERS} float double half bfloat16 __neg__ __rdiv__".split(), _elementwise),
    **dict.fromkeys(_BINARY, _elementwise),
    **dict.fromkeys([*(f"{name}_" for name in _EDITS.split()), *_AUGMENTED, "__idiv__"], _in_place),
    **dict.fromkeys(("to", "type", "type_as"), _convert),
    **dict.fromkeys(("softmax", "log_softmax"), _normalize),
    **dict.fromkeys(("view", "reshape", "flatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("transpose", "permute", "movedim", "swapaxes"), _permute),
    **dict.fromkeys(("logsumexp", "argmax", "amax", "sum", "mean"), _reduce),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _loss),
    "contiguous": _same,
    "detach": _detach,
    "gather": _gather,
    "__getitem__": _index,
    "__setitem__": _set_classes,
}


def _method(name: str) -> Callable[..., Any]:
    return lambda *args: _dispatch(getattr(torch.Tensor, name), *args)


for _name in (*_BINARY, *_AUGMENTED, "__neg__", "__getitem__", "__setitem__"):
    setattr(LazyLogits, _name, _method(_name))
