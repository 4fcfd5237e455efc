"""A prepared model's *boundary*: what happens around each outermost call of the model or its methods, on any engine.

It moves and casts inputs, turns autocast on, widens outputs, and refuses what would break the engine. It lives in
attributes of the user's own module, which keeps its class, its keys and its methods.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright._compat.module_calls import APPLY, CALL
from shardwright.distributed.progress import FORWARD, tracker
from shardwright.distributed.same_batch import SameBatch
from shardwright.distributed.same_loss import SameLoss
from shardwright.engines.base import Engine, param_info_of
from shardwright.engines.methods import StateDicts, methods_of
from shardwright.engines.state_dicts import LoadStateDict, guard_state_dicts
from shardwright.errors import ShardwrightError
from shardwright.nested import map_tensors, move, tensors_in
from shardwright.planning.dtypes import HALVES, Compute
from shardwright.planning.survey import PREPARED
from shardwright.transforms.override import Override
from shardwright.transforms.wrappers import unwrap

_FORWARDS = (CALL, "forward", "generate")  # the calls that always use the parameters
_ALONE = (
    "Its weights are sharded, so every rank must run the model, also to evaluate or generate. "
    "To run it on one rank, enter `with sw.unsharded(model):` on all."
)


class Boundary:
    """Runs each outermost call of one prepared model."""

    def __init__(self, engine: Engine, compute: Compute, device: torch.device, moves_inputs: bool) -> None:
        self.engine: Engine | None = engine  # None in a copy of the model
        self.compute, self.device, self.moves_inputs = compute, device, moves_inputs
        self.param_dtypes = {info.dtype for info in engine.params}
        self.never_cast = {compute.dtype, torch.int64, torch.bool}  # dtypes of inputs
        self.inside = self.autocast_now = False
        self.evaluating = self.has_run_without_grad = False
        self.has_peers = engine.mesh.job.size > 1
        self.gathers = engine.capabilities.shards_params and max(engine.mesh.model.size, engine.mesh.batch.size) > 1
        self.state_dicts: StateDicts | None = None  # made when a method is first given a mapping
        self.method_has_gathered = False
        self.edit_keywords: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # before any input is read
        shares_batches = engine.mesh.batch.size > 1 and engine.options.audit
        in_16_bits = any(dtype in HALVES for dtype in (compute.dtype, *self.param_dtypes))
        self.same_batch = SameBatch(engine.module, engine.mesh, in_16_bits) if shares_batches else None

    def __getstate__(self) -> dict[str, Any]:
        unset = dict.fromkeys(("engine", "same_batch", "edit_keywords"))
        return {**vars(self), "inside": False, "has_peers": False, **unset}

    def admit(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns an input in the dtype and on the device that the model takes."""
        dtype = tensor.dtype
        if dtype in self.compute.inputs:
            tensor = tensor.to(self.compute.dtype)
        elif dtype is torch.float32 and dtype not in self.param_dtypes and self.compute.dtype in HALVES:
            self.autocast_now = True  # narrowing it here would also round targets and time steps
        if self.moves_inputs and tensor.device != self.device:
            return move(tensor, self.device)
        return tensor

    def is_state_dict(self, value: object) -> bool:
        if not isinstance(value, Mapping) or torch.compiler.is_compiling():
            return False
        if self.state_dicts is None and self.engine is not None:
            self.state_dicts = StateDicts(self.engine)
        return self.state_dicts is not None and self.state_dicts.found_in(value)

    def call_with_inputs(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a method as the forward if it is given inputs, which are any tensors outside the model's state dict."""
        states = {key: value for key, value in (*enumerate(args), *kwargs.items()) if self.is_state_dict(value)}
        if not states:
            return self.call(name, method, args, kwargs) if tensors_in((args, kwargs)) else method(*args, **kwargs)
        inputs = tuple(None if index in states else value for index, value in enumerate(args))
        named_inputs = {key: None if key in states else value for key, value in kwargs.items()}
        if not tensors_in((inputs, named_inputs)):
            return method(*args, **kwargs)

        def with_states(*args: Any, **kwargs: Any) -> Any:
            args = tuple(states.get(index, value) for index, value in enumerate(args))
            return method(*args, **{key: states.get(key, value) for key, value in kwargs.items()})

        return self.call(name, with_states, inputs, named_inputs)

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        engine, compute = self.engine, self.compute
        self.autocast_now = compute.autocast
        if self.edit_keywords:
            kwargs = self.edit_keywords(kwargs)
        for value in args:
            if not (type(value) is torch.Tensor and value.dtype in self.never_cast and value.device == self.device):
                args = map_tensors(args, self.admit, True)
                break
        if kwargs:
            kwargs = map_tensors(kwargs, self.admit, True)
        run: Callable[[str, Callable[..., Any], Any, Any], Any] = _call_plainly
        may_have_gathered = True
        if engine:
            engine.gradient_state.before_forward((args, kwargs))
            run = engine.call
            if engine.capabilities.shards_params:
                if name in _FORWARDS or torch.compiler.is_compiling():
                    if name == "generate" and self.has_peers and _takes_synced_gpus(engine.module):
                        kwargs.setdefault("synced_gpus", True)  # or the rank that ends first leaves the others waiting
                    self.require_all_ranks(engine)
                    if self.same_batch:
                        self.same_batch.before_call(args, kwargs)
                else:
                    run = partial(self.call_sharded_method, engine)
                    may_have_gathered = self.method_has_gathered = False
        self.inside = True
        if self.has_peers:
            tracker.enter(FORWARD, self.gathers and name in _FORWARDS)
        try:
            if not self.autocast_now:
                output = run(name, method, args, kwargs)
            else:
                with torch.autocast(self.device.type, compute.dtype):
                    output = run(name, method, args, kwargs)
        except BaseException as error:
            tracker.fail(FORWARD, error)
            # After an error of ours the ranks may have parted, and abandoning a forward may communicate.
            recovers = not (isinstance(error, ShardwrightError) or in_backward())
            if engine and recovers and (may_have_gathered or self.method_has_gathered):
                engine.abandon_forward()
            raise
        finally:
            self.inside = False
        if self.has_peers:
            if engine and engine.mesh.context.size > 1:
                output = _joined(output)
            tracker.leave(FORWARD)
        if compute.upcast:
            output = map_tensors(output, lambda t: t.float() if t.dtype in HALVES else t)
        if engine:
            engine.gradient_state.after_forward(output)
            if self.same_batch:
                self.same_batch.after_call(output)
        return output

    def call_sharded_method(self, engine: Engine, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A method need not use the parameters, so the other ranks are not waited for until it gathers one."""

        def before_gathering() -> None:
            self.method_has_gathered = True
            if not in_backward():
                self.require_all_ranks(engine)
                if self.same_batch:
                    self.same_batch.before_call(args, kwargs)
                tracker.enter(FORWARD, self.gathers)

        return engine.call_method(name, method, args, kwargs, before_gathering)

    def require_all_ranks(self, engine: Engine) -> None:
        """Waits for all ranks where an evaluation begins, since scripts often leave that to one of them."""
        engine.confirm_edits()
        evaluating = not engine.module.training
        if evaluating and not self.evaluating:
            engine.mesh.control.barrier("a forward pass in eval mode", hint=_ALONE)
        elif not (evaluating or torch.is_grad_enabled() or self.has_run_without_grad):  # a loop may do it every step
            engine.mesh.control.barrier("a forward pass without gradients", hint=_ALONE)
        self.evaluating = evaluating
        self.has_run_without_grad = self.has_run_without_grad or not (torch.is_grad_enabled() or evaluating)


def _call_plainly(_name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _joined(output: Any) -> Any:
    """Makes outputs whole while all ranks are here, since one of them may read them alone."""
    from shardwright.transforms.context_parallel import joined

    return joined(output)


def _takes_synced_gpus(model: nn.Module) -> bool:
    generators = (getattr(type(module), "generate", None) for module in model.modules())
    methods = [inspect.signature(method).parameters for method in generators if callable(method)]
    passes_on = bool(methods) and any(p.kind is p.VAR_KEYWORD for p in methods[0].values())
    return any("synced_gpus" in names for names in (methods if passes_on else methods[:1]))


class _Guarded(Override):
    """Stands in for one method of a prepared model."""

    stays_when_unsharded = True

    def __init__(self, module: nn.Module, name: str, boundary: Boundary | None = None) -> None:
        super().__init__(module, name)
        self.boundary: Boundary = boundary or vars(module)[PREPARED]


class _Entry(_Guarded):
    """Sends the outermost call of the model, or of one of its methods, through the boundary."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # No bound method of the module, which the compiler would look up again by name, and find us.
        boundary, name, module = self.boundary, self.name, self.module
        if not boundary.inside:
            method = self.earlier or partial(getattr(type(module), name), module)
            if name in (CALL, "generate"):
                return boundary.call(name, method, args, kwargs)
            return boundary.call_with_inputs(name, method, args, kwargs)
        return self.earlier(*args, **kwargs) if self.earlier else getattr(type(module), name)(module, *args, **kwargs)


class _OneProcessCall(_Entry):
    """The model's call in one process. With nothing to cast or move it takes one frame: each shows in a tiny step."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        boundary, module = self.boundary, self.module
        engine, compute, device = boundary.engine, boundary.compute, boundary.device
        if kwargs or self.earlier or boundary.inside or engine is None or compute.autocast or compute.upcast:
            return _Entry.__call__(self, *args, **kwargs)
        for value in args:
            if not (type(value) is torch.Tensor and value.dtype in boundary.never_cast and value.device == device):
                return _Entry.__call__(self, *args)
        state = engine.gradient_state
        state.before_forward((args, kwargs))
        boundary.inside = True
        try:
            output = getattr(type(module), CALL)(module, *args)
        finally:
            boundary.inside = False
        state.after_forward(output)
        return output


class _ZeroGrad(_Guarded):
    """Clears gradients where the engine keeps them, but not those of an open accumulation window."""

    def __call__(self, set_to_none: bool = True) -> None:
        engine = self.boundary.engine
        if engine is not None:
            spared = engine.gradient_state.zero_grad(set_to_none)
            if spared or not engine.capabilities.one_process:
                return
        self.__wrapped__(set_to_none)  # which also reaches parameters that were added after `prepare`


class _Apply(_Guarded):
    """Follows or refuses `.to()`, `.half()` and their kind."""

    def __call__(self, change: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        boundary, engine = self.boundary, self.boundary.engine
        trials = [torch.empty(0, dtype=dtype, device=boundary.device) for dtype in boundary.param_dtypes]
        results = [change(trial) for trial in trials]
        if all((old.dtype, old.device) == (new.dtype, new.device) for old, new in zip(trials, results, strict=True)):
            if engine and engine.capabilities.shards_optimizer:
                return self.module
            return self.__wrapped__(change, *args, **kwargs)
        if engine and engine.capabilities.shards_params:
            _refuse_move()
        boundary.device, boundary.param_dtypes = results[0].device, {result.dtype for result in results}
        if isinstance(vars(self.module).get("device"), torch.device):
            vars(self.module)["device"] = boundary.device
        return self.__wrapped__(change, *args, **kwargs)


class _ApplyToPart(Override):
    """The same for a submodule with DTensors, which torch would swap for new ones even if nothing changes."""

    def __call__(self, change: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        infos = {info for param in self.module.parameters() if (info := param_info_of(param))}
        if not any(info.spec.is_sharded for info in infos):
            return self.__wrapped__(change, *args, **kwargs)
        trials = [torch.empty(0, dtype=info.dtype, device=info.engine.mesh.device) for info in infos]
        if any(change(trial) is not trial for trial in trials):
            _refuse_move()
        for child in self.module.children():  # one that was added later may still be elsewhere
            getattr(child, APPLY)(change)
        return self.module


def _refuse_move() -> NoReturn:
    raise ShardwrightError(
        "a model with sharded weights cannot be moved or cast after prepare().",
        "Do it before, or pass device=, precision= or dtypes= to prepare(). sw.unsharded(model, device='cpu') gives "
        "whole CPU weights.",
    )


class _NoSync:
    """The `no_sync()` of DDP, on every engine. One that shards gradients reduces them anyway."""

    def __init__(self, boundary: Boundary) -> None:
        self.boundary = boundary

    def __call__(self) -> AbstractContextManager[None]:
        engine = self.boundary.engine
        return engine.gradient_state.no_sync() if engine else nullcontext()


def install(engine: Engine, compute: Compute, device: torch.device, moves_inputs: bool) -> None:
    """Gives the engine's model its boundary."""
    module = engine.module
    boundary = vars(module)[PREPARED] = Boundary(engine, compute, device, moves_inputs)
    entry = _OneProcessCall if engine.capabilities.one_process and not boundary.has_peers else _Entry
    entry(module, CALL)
    for name in ("forward", *methods_of(type(module))):
        _Entry(module, name)
    _ZeroGrad(module, "zero_grad")
    _Apply(module, APPLY)
    if engine.capabilities.uses_dtensors:
        for part in module.modules():
            if APPLY not in vars(part) and next(part.parameters(), None) is not None:
                _ApplyToPart(part, APPLY)
    guard_state_dicts(engine)
    if not hasattr(module, "no_sync"):
        vars(module)["no_sync"] = _NoSync(boundary)
    if moves_inputs:
        for inner in module.modules():  # a model that noted its device while it was built
            noted = vars(inner).get("device")
            if isinstance(noted, torch.device) or str(noted).split(":")[0] in ("cpu", device.type):
                vars(inner)["device"] = device
    if not hasattr(module, "device"):
        vars(module)["device"] = device


def extend(boundary: Boundary, part: nn.Module) -> None:
    """Sends calls of a part through the model's boundary too, for a part that takes the model's place."""
    for name in (CALL, "forward", *methods_of(type(part))):
        if not isinstance(vars(part).get(name), _Entry):
            _Entry(part, name, boundary)


def uninstall(module: nn.Module) -> None:
    """Makes a copy of a prepared model a plain one again."""
    for name, value in list(vars(module).items()):
        if isinstance(value, (_Guarded, LoadStateDict, _NoSync, Boundary)):
            del vars(module)[name]
            if isinstance(value, Override) and value.earlier:
                vars(module)[name] = value.earlier


def boundary_of(model: nn.Module) -> Boundary | None:
    return vars(unwrap(model)).get(PREPARED)


def same_loss_of(engine: Engine) -> SameLoss | None:
    """Returns what compares the losses of the ranks that share this engine's batches, if any do and are audited."""
    boundary = boundary_of(engine.module) if engine.mesh.batch.size > 1 else None
    return boundary.same_batch.same_loss if boundary and boundary.same_batch else None


def engine_of(model: nn.Module) -> Engine | None:
    boundary = boundary_of(model)
    return boundary.engine if boundary else None
