"""What a split block returns: a tensor with the whole sequence's shape, of which this rank holds its own tokens.

The next block takes those as they are, and so do operators that work inside each token, such as the final norm. Any
other use joins the sequence first. So the code around the blocks is right whatever it does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from shardwright._compat.dispatch import without_memory, writes_to
from shardwright._compat.operators import COMPUTED_ATTRIBUTES, METADATA
from shardwright._compat.subclasses import name_of, reads_attribute, subclasses_disabled
from shardwright.nested import map_tensors, tensors_in
from shardwright.transforms.context_parallel.collectives import Partition, share


class SplitTensor(torch.Tensor):
    """Autograd sees the whole shape, so hooks and custom functions get the gradient that they would in one process."""

    part: torch.Tensor  # outside autograd
    tokens: Partition
    token_dim: int  # counted from the end, as broadcasting does
    excess: int  # the factor by which the part is too large, as that of a gradient is
    window: slice | None  # of the tokens, if the tensor is only those
    joined: torch.Tensor | None  # once there is one, it has the value, since it may be edited in place

    @staticmethod
    def __new__(
        cls, part: torch.Tensor, tokens: Partition, dim: int, excess: int = 1, window: slice | None = None
    ) -> "SplitTensor":
        shape = list(part.shape)
        shape[dim] = len(range(tokens.length)[window or slice(None)])
        strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
        self = without_memory(cls, shape, strides, 0, part.dtype, part.device, 0)
        self.part, self.tokens, self.token_dim = part, tokens, dim % part.dim() - part.dim()
        self.excess, self.window, self.joined = excess, window, None
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in _WITHOUT_VALUES or (reads_attribute(function) and name not in COMPUTED_ATTRIBUTES):
            with subclasses_disabled():
                return function(*args, **kwargs)
        rule = _RULES.get(name)
        splits = [each for each in tensors_in((args, kwargs)) if isinstance(each, SplitTensor)]
        if rule and all(is_split(each, splits[0].tokens, splits[0].token_dim) for each in splits):
            result = rule(splits[0], function, *args, **kwargs)
            if result is not None:
                return result
        args, kwargs = joined((args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Gets what autograd itself does, such as adding two gradients."""
        first, kwargs = args[0], kwargs or {}
        if function in _LINEAR and all(_are_alike(first, each) for each in args):
            part = function(*(each.part for each in args), **kwargs)
            return SplitTensor(part, first.tokens, first.token_dim, first.excess)
        values, named = map_tensors((args, kwargs), _value_of)
        result = function(*values, **named)
        if isinstance(first, SplitTensor) and any(each is first for each in writes_to(function, args, kwargs)):
            first.joined = values[0]
            return first
        return result

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return _whole(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _whole(self).__reduce_ex__(protocol)


def as_whole(part: torch.Tensor, tokens: Partition, dim: int, window: slice | None = None) -> torch.Tensor:
    """Returns the tensor of which this is the rank's part. It takes no collective."""
    return Wrap.apply(part, tokens, dim, window)


def own_part(tensor: torch.Tensor, tokens: Partition, dim: int) -> torch.Tensor:
    """Returns this rank's tokens of a tensor that has the whole shape."""
    return Unwrap.apply(tensor) if is_split(tensor, tokens, dim) else tokens.split(_whole(tensor), dim)


def joined(value: Any) -> Any:
    """Returns the value with plain, whole tensors. Every rank of the group calls it."""
    return map_tensors(value, _whole)


def is_split(tensor: torch.Tensor, tokens: Partition, dim: int) -> bool:
    """Whether the tensor's part is this rank's run of these tokens, and is still its value."""
    if not isinstance(tensor, SplitTensor) or tensor.joined is not None or tensor.window or tensor.excess != 1:
        return False
    return tensor.tokens == tokens and (tensor.token_dim - dim) % tensor.part.dim() == 0


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, SplitTensor):
        return tensor
    if tensor.joined is not None and (tensor.joined.requires_grad or not tensor.requires_grad):
        return tensor.joined
    # Its first use may be one without gradients, and the next one not.
    with torch.inference_mode(tensor.part.is_inference()), torch.enable_grad():
        whole = _Gather.apply(tensor)
    if not (tensor.is_leaf and tensor.requires_grad):  # whose graph refers to it
        tensor.joined = whole
    return whole


def _value_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the whole tensor, outside autograd."""
    if not isinstance(tensor, SplitTensor):
        return tensor
    if tensor.joined is not None:
        return tensor.joined.detach()
    part = tensor.part if tensor.excess == 1 else tensor.part / tensor.excess
    whole = tensor.tokens.gather(part, tensor.token_dim)
    return whole[_index(tensor.token_dim, tensor.window)].contiguous() if tensor.window else whole


def _index(dim: int, tokens: slice) -> tuple[Any, ...]:
    return (..., tokens, *[slice(None)] * (-dim - 1))


def _are_alike(first: Any, other: Any) -> bool:
    if not (isinstance(first, SplitTensor) and isinstance(other, SplitTensor)) or other.joined is not None:
        return False
    same = (first.tokens, first.token_dim, first.excess) == (other.tokens, other.token_dim, other.excess)
    return same and other.window is None


class Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, tokens: Partition, dim: int, window: slice | None) -> torch.Tensor:
        whole = SplitTensor(part.detach(), tokens, dim, 1, window)
        ctx.tokens, ctx.dim, ctx.window = tokens, whole.token_dim, window
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        tokens, dim = ctx.tokens, ctx.dim
        if isinstance(gradient, SplitTensor) and gradient.joined is None and gradient.excess == tokens.ranks.size:
            return gradient.part, None, None, None
        whole = _value_of(gradient)
        if ctx.window:
            shape = list(whole.shape)
            shape[dim] = tokens.length
            inside, whole = whole, whole.new_zeros(shape)
            whole[_index(dim, ctx.window)] = inside
        return tokens.own(whole, dim) * tokens.ranks.size, None, None, None


class Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: SplitTensor) -> torch.Tensor:
        ctx.tokens, ctx.dim = whole.tokens, whole.token_dim
        return whole.part.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return SplitTensor(gradient, ctx.tokens, ctx.dim, ctx.tokens.ranks.size)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: SplitTensor) -> torch.Tensor:
        return _value_of(whole)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient


# A rule runs its operator on this rank's tokens, or returns None where its arguments need the whole sequence.


def _elementwise(like: SplitTensor, function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    tokens, dim = like.tokens, like.token_dim
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        return None
    lengths = {each.shape[dim] for each in tensors_in((args, kwargs)) if each.dim() >= -dim}
    if not lengths <= {1, tokens.length}:
        return None

    def for_own_tokens(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() >= -dim and tensor.shape[dim] == tokens.length:
            return own_part(tensor, tokens, dim)
        return share(tensor, tokens.ranks)

    args, kwargs = map_tensors((args, kwargs), for_own_tokens)
    result = function(*args, **kwargs)
    return result if result is NotImplemented else as_whole(result, tokens, dim)


def _convert(like: SplitTensor, function: Any, /, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Other tensors among the arguments only give their dtype and device."""
    args, kwargs = map_tensors((args, kwargs), lambda each: each.part if isinstance(each, SplitTensor) else each)
    if tensor is not like:
        return function(tensor, *args, **kwargs)
    part = Unwrap.apply(like)
    result = function(part, *args, **kwargs)
    if result is part:
        return like
    is_beside = isinstance(result, torch.Tensor) and result.device == part.device
    return as_whole(result, like.tokens, like.token_dim) if is_beside else None


def _norm(like: SplitTensor, function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    shape = args[1] if len(args) > 1 else kwargs["normalized_shape"]
    return _elementwise(like, function, *args, **kwargs) if len(shape) < -like.token_dim else None


def _reduce(like: SplitTensor, function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    dim = args[1] if len(args) == 2 else kwargs.get("dim")
    is_inside_token = dim in (-1, like.dim() - 1) and like.token_dim != -1
    return _elementwise(like, function, *args, **kwargs) if is_inside_token and kwargs.get("keepdim") else None


def _dropout(like: SplitTensor, function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    return like if kwargs.get("p") == 0 or kwargs.get("training") is False else None


def _reshape(like: SplitTensor, function: Any, /, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Follows one that changes nothing, as autograd's view of a custom function's input does."""
    if tensor is not like or kwargs or not args or isinstance(args[0], torch.dtype):
        return None
    sizes = args[0].shape if isinstance(args[0], torch.Tensor) else args if isinstance(args[0], int) else args[0]
    if len(sizes) != like.dim() or any(new not in (-1, old) for new, old in zip(sizes, like.shape, strict=True)):
        return None
    return as_whole(Unwrap.apply(like), like.tokens, like.token_dim)


def _append(like: SplitTensor, function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    """Follows a cache that adds its first keys to an empty tensor."""
    tensors = args[0] if args else ()
    if [each.dtype for each in tensors if each is not like and each.shape == (0,)] != [like.dtype] or len(tensors) != 2:
        return None
    return like.clone()


def _window(like: SplitTensor, function: Any, /, tensor: torch.Tensor, index: Any) -> torch.Tensor | None:
    """Follows a cache that keeps its last keys, so that they are not joined unless they are read."""
    if tensor is not like or not isinstance(index, tuple) or len(index) != like.dim():
        return None
    window = index[like.token_dim]
    if not all(isinstance(each, slice) and (each is window or each == slice(None)) for each in index):
        return None
    if sum(each is window for each in index) > 1:
        return None
    return as_whole(Unwrap.apply(like), like.tokens, like.token_dim, window)


_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow")
_ELEMENTWISE = "neg abs square sqrt rsqrt exp tanh sigmoid relu gelu silu clamp lerp __neg__"
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*_ELEMENTWISE.split(), *_ARITHMETIC], _elementwise),
    **dict.fromkeys([f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")], _elementwise),
    **dict.fromkeys("to type_as float double half bfloat16 contiguous clone detach".split(), _convert),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("mean", "sum"), _reduce),
    **dict.fromkeys(("view", "reshape", "view_as"), _reshape),
    "dropout": _dropout,
    "cat": _append,
    "__getitem__": _window,
}
# These need no values, or are about the tensor's place in autograd's graph.
_WITHOUT_VALUES = (METADATA - {"untyped_storage", "record_stream"}) | {"__hash__", "requires_grad", "grad", "backward"}
_LINEAR = (torch.ops.aten.add.Tensor, torch.ops.aten.detach.default, torch.ops.aten.clone.default)
