"""A *stand-in* is a copy of a prepared model on which its own library can run its saving code, on one rank.

It has the model's classes and attributes, and nothing of the engine. Its parameters are *deferred*: they have their
full shapes and no memory, and fetch their values when these are first used. So only what the library saves is gathered.
"""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright._compat.modules import FORWARD_HOOK_TABLES, parameter_table, replace_parameter_table
from shardwright._compat.subclasses import name_of, subclasses_disabled
from shardwright.checkpoint.fetching import Fetch, Source, source_of
from shardwright.engines.additions import Added
from shardwright.engines.base import ParamInfo, all_engines
from shardwright.engines.full_tensors import is_shard, sharded_info
from shardwright.engines.libraries import inherits
from shardwright.engines.state_dicts import refuse_copy
from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in
from shardwright.paths import display_path
from shardwright.planning.formats import DENSE, format_of
from shardwright.planning.survey import PREPARED
from shardwright.transforms.override import Override

_NEED_NO_VALUES = frozenset(
    "shape size dim ndim numel nelement __len__ dtype element_size is_floating_point is_complex device is_cuda is_meta "
    "layout is_sparse is_nested is_quantized requires_grad requires_grad_ is_leaf grad grad_fn __hash__".split()
)
_MODULE_TABLES = frozenset(vars(nn.Module()))


class Deferred(torch.Tensor):
    """A tensor that turns into a plain one, in place, when its values are first used."""

    read: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        if name == "detach":
            return deferred(args[0], partial(_values, args[0]))
        if name not in _NEED_NO_VALUES:
            for tensor in tensors_in((args, kwargs)):
                _fill(tensor)
        with subclasses_disabled():
            return function(*args, **kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _fill(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_fill(self), memo)


class _DeferredParameter(Deferred, nn.Parameter):
    pass


def deferred(like: Source, read: Callable[[], torch.Tensor], requires_grad: bool | None = None) -> Deferred:
    """Returns a deferred tensor, which is a parameter if `requires_grad` is given."""
    hollow = torch.empty((), dtype=like.dtype, device="cpu").expand(like.shape)
    tensor: Any = hollow.as_subclass(Deferred) if requires_grad is None else _DeferredParameter(hollow, requires_grad)
    tensor.read = read
    return tensor


def _fill(tensor: Any) -> torch.Tensor:
    if isinstance(tensor, Deferred):
        values = tensor.read()
        del tensor.read
        tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor  # type: ignore[assignment]
        tensor.data = values
    return tensor


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return _fill(tensor).detach()


def parameter_sources(model: nn.Module) -> dict[str, Source]:
    """Returns all that the model's stand-in may fetch."""
    return {key: source_of(param) for key, param in model.named_parameters()}


def stand_in(model: nn.Module, fetch: Fetch, with_four_bit: bool = False) -> Any:
    """Returns the model's stand-in. Buffers, configs and quantized parameters that are whole are the model's own.

    A sharded 4-bit weight cannot be deferred, since its layer reads its scales. `with_four_bit` fetches those now.
    """
    copies: dict[int, Any] = {}
    for key, param in model.named_parameters():
        if (info := sharded_info(param)) and info.packing:
            unread = deferred(info, partial(_refuse_bytes, info), requires_grad=False)
            copies[id(param)] = info.packing.from_bytes(fetch(key)) if with_four_bit else unread
        elif is_shard(param) or format_of(param) is DENSE:
            like = source_of(param) if is_shard(param) else param
            copies[id(param)] = deferred(like, partial(fetch, key), param.requires_grad)
    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    copies |= {id(module): object.__new__(own_class(module)) for module in modules}
    for module in modules:
        twin, added = copies[id(module)], _added_by_splitting(module)
        for name, value in vars(module).items():
            if added and name in added.attributes and not isinstance(value, Override):
                continue
            while isinstance(value, Override):
                value = value.earlier or refuse_copy
            if name in FORWARD_HOOK_TABLES:
                vars(twin)[name] = OrderedDict()
            elif name in _MODULE_TABLES and isinstance(value, OrderedDict):
                vars(twin)[name] = OrderedDict((k, _copy(v, copies)) for k, v in value.items() if not _is_engines(v))
            elif name != PREPARED and value is not refuse_copy:
                vars(twin)[name] = _copy(value, copies)
        replace_parameter_table(twin, {k: copies.get(id(v), v) for k, v in parameter_table(module).items()})
    twin = copies.get(id(model), model)
    if twin is not model:
        vars(twin)["to"] = partial(_move, twin)
    return twin


def _refuse_bytes(info: ParamInfo) -> NoReturn:
    raise ShardwrightError(
        f"{display_path(info.path)} is a sharded 4-bit weight, which cannot be saved with an adapter.",
        "Save it inside `with sw.unsharded(model):`.",
    )


def own_class(module: nn.Module) -> type[nn.Module]:
    """Returns the class that the module had before FSDP gave it another."""
    if added := _added_by_splitting(module):
        return added.own_class
    kind = type(module)
    return kind.__bases__[-1] if inherits(module, "torch", "FSDPModule") else kind


def _added_by_splitting(module: nn.Module) -> Added | None:
    engines = (engine for engine in list(all_engines) if engine.mesh.tensor.size > 1)
    return next((added for engine in engines if (added := engine.additions.by_module.get(module))), None)


def _move(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """diffusers calls `to(dtype=None)` before it saves an adapter, which would fetch every parameter."""
    if all(value is None for value in (*args, *kwargs.values())):
        return model
    return type(model).to(model, *args, **kwargs)


def _is_engines(hook: object) -> bool:
    package = str(getattr(hook, "__module__", ""))
    return not isinstance(hook, nn.Module) and package.startswith(("torch.distributed.", "deepspeed."))


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Copies plain containers and peft's configs, which saving may edit, and points them at the stand-in's members."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) in (dict, OrderedDict):
        copies[id(value)] = result = type(value)()
        result.update((key, _copy(item, copies)) for key, item in value.items())
    elif type(value) is list:
        copies[id(value)] = result = []
        result.extend(_copy(item, copies) for item in value)
    elif type(value) is tuple:
        result = tuple(_copy(item, copies) for item in value)
    elif type(value) is MethodType and id(value.__self__) in copies:
        result = MethodType(value.__func__, copies[id(value.__self__)])
    elif type(value) is set or (dataclasses.is_dataclass(value) and inherits(value, "peft", "PeftConfigMixin")):
        copies[id(value)] = result = copy.copy(value)
    else:
        result = value
    return result
