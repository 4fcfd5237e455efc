"""What stands where logits would be, and the refusals of `chunked_loss`."""

from typing import Any, NamedTuple, NoReturn

import torch

from shardwright._compat.subclasses import name_of
from shardwright.errors import ShardwrightError

ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_OPERATORS = (
    *(f"{side}{name}" for name in (*ARITHMETIC, "matmul", "floordiv", "mod") for side in ("", "r")),
    *"neg abs lt le gt ge getitem setitem float int".split(),
)


class Unchunkable(ShardwrightError):
    """A model's loss cannot be computed in chunks."""


def unchunkable(model: str, cause: str, fix: str = "") -> Unchunkable:
    advice = f"{fix}, or leave chunked_loss out." if fix else "Leave chunked_loss out."
    return Unchunkable(f"chunked_loss cannot chunk the loss of {model}: {cause}.", advice)


class AbsentAttribute(Unchunkable, AttributeError):
    """An AttributeError too, since libraries ask with `hasattr` whether a part of an output is like a tensor."""


class NoTensor:
    """Takes a tensor's place, and answers each use that a subclass does not define with its `refusal`."""

    __slots__ = ()

    def refusal(self, use: str) -> ShardwrightError:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AbsentAttribute(str(self.refusal(name)))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise first_of(cls, (args, kwargs)).refusal(name_of(function))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise self.refusal("numpy")


def _refusing(name: str) -> Any:
    def refuse(self: NoTensor, *_: Any) -> NoReturn:
        raise self.refusal(name)

    return refuse


for _name in _OPERATORS:
    setattr(NoTensor, f"__{_name}__", _refusing(_name))


def first_of(kind: type, value: Any) -> Any:
    """Returns the first instance of the class among a function's arguments, or None."""
    if isinstance(value, kind):
        return value
    members = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return next((found for member in members if (found := first_of(kind, member)) is not None), None)


class AbsentLogits(NoTensor):
    """The logits of a call that has ended."""

    _REASON = "the logits are absent: with chunked_loss=True, a model that is given labels never builds them."
    _FIX = "Call the model without labels to get them, or leave chunked_loss out."

    def refusal(self, use: str) -> ShardwrightError:
        return ShardwrightError(self._REASON, self._FIX)

    def __len__(self) -> NoReturn:
        raise self.refusal("len")

    def __repr__(self) -> str:
        return f"<{self._REASON} {self._FIX}>"


class _Tensors(NamedTuple):
    tensors: tuple[torch.Tensor, ...]


class Operands(NoTensor, _Tensors):
    """What a head's forward hooks see: the tensors that its logits would be computed from.

    An engine's hooks treat them as any module's outputs. So the head is gathered once for the forward pass and once for
    the backward, and its gradient is reduced once, however many chunks a rank has.
    """

    __slots__ = ()

    def refusal(self, use: str) -> ShardwrightError:
        return unchunkable("this model", f"a forward hook of its head applies `{use}` to the logits", "Remove the hook")
