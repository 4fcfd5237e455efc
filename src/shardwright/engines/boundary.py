"""What a prepared model does at its edge, on every engine: inputs, autocast, outputs and guards.

It lives in attributes of the user's own module, which keeps its class, its keys and its methods.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright.distributed.progress import FORWARD, tracker
from shardwright.engines.base import Engine
from shardwright.engines.full_tensors import load_whole
from shardwright.errors import ShardwrightError
from shardwright.nested import map_tensors, move, tensors_in
from shardwright.planning.dtypes import HALVES, Compute
from shardwright.planning.survey import PREPARED
from shardwright.transforms.override import Override
from shardwright.transforms.wrappers import unwrap

# Methods that take tensors to store them, not to compute with them.
_HOUSEKEEPING = re.compile(r"_|(save|load|push|set|register|resize|init|tie|add|from|reset)(_|$)|.*state_dict")
_ALONE = "Its weights are sharded, so every rank must run the model, also to evaluate or generate."


def refuse_copy(*_: Any) -> None:
    raise ShardwrightError(
        "a model with sharded weights cannot be copied or pickled: each rank holds only parts.",
        "Use sw.EMA for an average, sw.export or sw.save to store it, or copy it before prepare().",
    )


class Boundary:
    def __init__(self, engine: Engine, compute: Compute, device: torch.device, moves_inputs: bool) -> None:
        self.engine: Engine | None = engine  # None in a copy of the model
        self.compute, self.device, self.moves_inputs = compute, device, moves_inputs
        self.weight_dtypes = {info.dtype for info in engine.params}
        self.welcome = {compute.dtype, torch.int64, torch.bool}  # inputs that `admit` would never cast
        self.inside = self.autocast_now = False
        self.evaluating = self.has_run_without_grad = False
        self.has_peers = engine.mesh.job.size > 1
        self.gathers = engine.capabilities.shards_params and engine.mesh.shard.size > 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "engine": None, "inside": False, "has_peers": False}

    def admit(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = tensor.dtype
        if dtype in self.compute.inputs:
            tensor = tensor.to(self.compute.dtype)
        elif dtype is torch.float32 and dtype not in self.weight_dtypes and self.compute.dtype in HALVES:
            self.autocast_now = True  # narrowing it here would also round targets and time steps
        if self.moves_inputs and tensor.device != self.device:
            return move(tensor, self.device)
        return tensor

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        engine, compute = self.engine, self.compute
        self.autocast_now = compute.autocast
        for value in args:
            if not (type(value) is torch.Tensor and value.dtype in self.welcome and value.device == self.device):
                args = map_tensors(args, self.admit, True)
                break
        if kwargs:
            kwargs = map_tensors(kwargs, self.admit, True)
        if engine:
            engine.gradient_state.before_forward((args, kwargs))
            if engine.capabilities.shards_params:
                self.before_gathering(engine, name, method, kwargs)
        self.inside = True
        if self.has_peers:
            tracker.enter(FORWARD, self.gathers and name in ("_call_impl", "forward", "generate"))
        try:
            if not self.autocast_now:
                output = engine.call(name, method, args, kwargs) if engine else method(*args, **kwargs)
            else:
                with torch.autocast(self.device.type, compute.dtype):
                    output = engine.call(name, method, args, kwargs) if engine else method(*args, **kwargs)
        except BaseException as error:
            tracker.fail(FORWARD, error)
            if engine and not (isinstance(error, ShardwrightError) or in_backward()):  # or the ranks may have parted
                engine.abandon_forward()
            raise
        finally:
            self.inside = False
        if self.has_peers:
            tracker.leave(FORWARD)
        if compute.upcast:
            output = map_tensors(output, lambda t: t.float() if t.dtype in HALVES else t)
        if engine:
            engine.gradient_state.after_forward(output)
        return output

    def before_gathering(self, engine: Engine, name: str, method: Callable[..., Any], kwargs: Any) -> None:
        if name == "generate" and engine.mesh.job.size > 1 and _takes_synced_gpus(engine.module):
            kwargs.setdefault("synced_gpus", True)  # or the rank that ends first leaves the others waiting
        evaluating = not engine.module.training
        if evaluating and not self.evaluating:
            engine.mesh.control.barrier("a forward pass in eval mode", hint=_ALONE)
        elif not (evaluating or torch.is_grad_enabled() or self.has_run_without_grad):  # a loop may do it every step
            engine.mesh.control.barrier("a forward pass without gradients", hint=_ALONE)
        self.evaluating = evaluating
        self.has_run_without_grad = self.has_run_without_grad or not (torch.is_grad_enabled() or evaluating)


def _takes_synced_gpus(model: nn.Module) -> bool:
    generators = (getattr(type(module), "generate", None) for module in model.modules())
    methods = [inspect.signature(method).parameters for method in generators if callable(method)]
    passes_on = bool(methods) and any(p.kind is p.VAR_KEYWORD for p in methods[0].values())
    return any("synced_gpus" in names for names in (methods if passes_on else methods[:1]))


class _Guarded(Override):
    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name)
        self.boundary: Boundary = vars(module)[PREPARED]


class _Entry(_Guarded):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # No bound method of the module, which the compiler would look up again by name, and find us.
        boundary, name, module = self.boundary, self.name, self.module
        if not boundary.inside and (name in ("_call_impl", "generate") or tensors_in((args, kwargs))):
            return boundary.call(name, self.earlier or partial(getattr(type(module), name), module), args, kwargs)
        return self.earlier(*args, **kwargs) if self.earlier else getattr(type(module), name)(module, *args, **kwargs)


class _ZeroGrad(_Guarded):
    def __call__(self, set_to_none: bool = True) -> None:
        engine = self.boundary.engine
        if engine is not None:
            spared = engine.gradient_state.zero_grad(set_to_none)
            if spared or not engine.capabilities.one_process:
                return
        self.__wrapped__(set_to_none)  # which also reaches parameters that were added after `prepare`


class _Apply(_Guarded):
    """Behind `.to()`, `.half()` and their kind."""

    def __call__(self, change: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        boundary, engine = self.boundary, self.boundary.engine
        trials = [torch.empty(0, dtype=dtype, device=boundary.device) for dtype in boundary.weight_dtypes]
        results = [change(trial) for trial in trials]
        if all((old.dtype, old.device) == (new.dtype, new.device) for old, new in zip(trials, results, strict=True)):
            return (
                self.module
                if engine and engine.capabilities.shards_optimizer
                else self.__wrapped__(change, *args, **kwargs)
            )
        if engine and engine.capabilities.shards_params:
            raise ShardwrightError(
                "a model with sharded weights cannot be moved or cast after prepare().",
                "Pass device= or precision= to prepare(); sw.state_dict() and sw.export() give whole CPU weights.",
            )
        boundary.device, boundary.weight_dtypes = results[0].device, {result.dtype for result in results}
        if isinstance(vars(self.module).get("device"), torch.device):
            vars(self.module)["device"] = boundary.device
        return self.__wrapped__(change, *args, **kwargs)


class _LoadStateDict(_Guarded):
    def __call__(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        engine = self.boundary.engine
        if engine and assign:
            raise ShardwrightError("load_state_dict(assign=True) would replace prepared weights.", "Leave assign out.")
        if engine and engine.capabilities.shards_params:
            return load_whole(engine, state_dict, strict)
        return self.__wrapped__(state_dict, strict, assign)


class _NeedsWhole(_Guarded):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is not None:
            return self.__wrapped__(*args, **kwargs)
        raise ShardwrightError(
            f"{self.name}() would give this rank's shards, not the weights.",
            "Call sw.export(model, path) or sw.state_dict(model), on every rank.",
        )


class _NoSync:
    def __init__(self, boundary: Boundary) -> None:
        self.boundary = boundary

    def __call__(self) -> AbstractContextManager[None]:
        """As DDP's. An engine that shards gradients reduces them anyway."""
        engine = self.boundary.engine
        return engine.gradient_state.no_sync() if engine else nullcontext()


def install(engine: Engine, compute: Compute, device: torch.device, moves_inputs: bool) -> None:
    module, kind = engine.module, type(engine.module)
    boundary = vars(module)[PREPARED] = Boundary(engine, compute, device, moves_inputs)
    methods = [
        name
        for name in dir(kind)
        if isinstance(inspect.getattr_static(kind, name, None), FunctionType)
        and not (hasattr(nn.Module, name) or _HOUSEKEEPING.match(name))
        and not inspect.getattr_static(kind, name).__module__.startswith("torch.")
    ]
    for name in ("_call_impl", "forward", *methods):
        _Entry(module, name)
    _ZeroGrad(module, "zero_grad")
    _Apply(module, "_apply")
    _LoadStateDict(module, "load_state_dict")
    for inner in module.modules() if engine.capabilities.shards_params else ():
        if any(True for _ in inner.parameters(recurse=inner is module)):
            vars(inner).update(__deepcopy__=refuse_copy, __reduce_ex__=refuse_copy)
    if engine.capabilities.shards_params and not engine.capabilities.uses_dtensors:
        _NeedsWhole(module, "state_dict")
    if engine.capabilities.shards_params and hasattr(kind, "save_pretrained"):
        _NeedsWhole(module, "save_pretrained")
    if not hasattr(module, "no_sync"):
        vars(module)["no_sync"] = _NoSync(boundary)
    for inner in module.modules():  # a model that noted its device while it was built
        noted = vars(inner).get("device")
        if moves_inputs and (isinstance(noted, torch.device) or str(noted).split(":")[0] in ("cpu", device.type)):
            vars(inner)["device"] = device
    if not hasattr(module, "device"):
        vars(module)["device"] = device


def uninstall(module: nn.Module) -> None:
    """Makes a copy of a prepared model a plain one again."""
    for name, value in list(vars(module).items()):
        if isinstance(value, (_Guarded, _NoSync, Boundary)):
            del vars(module)[name]
            if isinstance(value, _Guarded) and value.earlier:
                vars(module)[name] = value.earlier


def boundary_of(model: nn.Module) -> Boundary | None:
    return vars(unwrap(model)).get(PREPARED)


def engine_of(model: nn.Module) -> Engine | None:
    boundary = boundary_of(model)
    return boundary.engine if boundary else None


def has_sharded_weights(model: nn.Module) -> bool:
    engine = engine_of(model)
    return engine is not None and engine.capabilities.shards_params
