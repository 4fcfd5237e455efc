"""Tells exactly whether the script has edited a tensor in place, without reading it.

A tensor's version counts in-place operators, but not those on its `.data`. So a watched tensor gets a subclass whose
`.data` shares its version. A copy-on-write mark would not do: some kernels take it off when they only read.
"""

import functools
import sys
from typing import Any

import torch
from torch import nn

from shardwright._compat.probes import require
from shardwright.errors import ShardwrightError

_DATA: Any = vars(torch._C.TensorBase)["data"]
_ALIAS = "_shardwright_data"
_ENGINES = ("deepspeed.", "torch.distributed.", "shardwright.")  # they gather and free through `.data`


def _called_by_an_engine() -> bool:
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return caller.startswith(_ENGINES) and caller != __name__  # `check` plays the script


def real_data(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an alias with a version of its own, which counts edits in inference mode too."""
    if not torch.is_inference_mode_enabled() or tensor.is_inference():
        return _DATA.__get__(tensor)
    with torch.inference_mode(False):
        return _DATA.__get__(tensor)


def _get_data(tensor: torch.Tensor) -> torch.Tensor:
    return _DATA.__get__(tensor) if _called_by_an_engine() else vars(tensor).get(_ALIAS, tensor).detach()


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if _called_by_an_engine():
        _DATA.__set__(tensor, value)
    elif value is not tensor:  # as it is in a `.to()` that changes nothing
        if value.shape != tensor.shape:
            raise ShardwrightError(
                "the model assigns to the `.data` of a sharded parameter, which cannot be replaced.",
                "Pass the new values to model.load_state_dict(values, strict=False), or resize it before prepare().",
            )
        vars(tensor).get(_ALIAS, tensor).detach().copy_(value.detach())


def _set(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`register_parametrization` sets a parameter to itself, as peft has it do in each forward. That is no edit."""
    if len(args) == 1 and args[0] is tensor:
        return tensor
    return torch.Tensor.set_(tensor, *args, **kwargs)


class _WatchedTensor(torch.Tensor):
    __torch_function__: Any = torch._C._disabled_torch_function_impl
    data: Any = property(_get_data, _set_data)
    set_: Any = _set

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class _WatchedParameter(nn.Parameter):
    data: Any = property(_get_data, _set_data)
    set_: Any = _set


_WATCHED: dict[type, type] = {torch.Tensor: _WatchedTensor, nn.Parameter: _WatchedParameter}


@functools.cache
def _watched_class(kind: type) -> type:
    members = {"__slots__": (), "data": property(_get_data, _set_data), "set_": _set}
    return type(kind)(kind.__name__, (kind,), members)


class EditWatch:
    """Watches one tensor, which must not be an inference tensor, until `end`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.kind, self.version = tensor, type(tensor), tensor._version
        if self.kind in _WATCHED:
            tensor.__class__ = _WATCHED[self.kind]

    def take_edit(self) -> bool:
        """Returns whether the tensor was edited since the last time that this was asked."""
        before, self.version = self.version, self.tensor._version
        return before != self.version

    def is_abandoned(self) -> bool:
        """Returns whether nothing else holds the tensor or a view of it, so that no edit can follow."""
        if sys.getrefcount(self.tensor) > 2:  # ours, and the argument
            return False
        storage = self.tensor.untyped_storage()
        return torch._C._storage_Use_Count(storage._cdata) <= 2  # the tensor's, and that of `storage`

    def end(self) -> None:
        if type(self.tensor) is _WATCHED.get(self.kind):
            self.tensor.__class__ = self.kind


class StorageWatch:
    """Watches a parameter that keeps its storage for good.

    Its `.data` counts a version of its own, so that an edit through it spares a graph, as in plain PyTorch.
    """

    def __init__(self, param: nn.Parameter, subclass: bool = False) -> None:
        """With `subclass`, the `.data` of a parameter of any class is watched."""
        self.tensor, self.alias = param, real_data(param)
        self.version = param._version + self.alias._version
        if type(param) is nn.Parameter:
            vars(param)[_ALIAS] = self.alias
            param.__class__ = _WatchedParameter
        elif subclass:
            vars(param)[_ALIAS] = self.alias
            param.__class__ = _watched_class(type(param))

    def take_edit(self) -> bool:
        """Returns whether the parameter was edited since the last time that this was asked."""
        before, self.version = self.version, self.tensor._version + self.alias._version
        return before != self.version


def check() -> None:
    with torch.inference_mode(False):
        watch = EditWatch(torch.zeros(2, device="cpu"))
        view = watch.tensor.data[:1]
        require(not watch.take_edit() and not watch.is_abandoned(), "a view holds a storage, and is no edit")
        view.add_(1)
        require(watch.take_edit(), "a detached tensor shares its version")
        watch.tensor.data = torch.ones(2, device="cpu")
        require(watch.take_edit() and watch.tensor.tolist() == [1, 1], "a subclass can stand in for `.data`")
        del view
        held = watch.tensor
        require(not watch.is_abandoned(), "a reference to a tensor is counted")
        del held
        require(watch.is_abandoned(), "a storage counts its users")
