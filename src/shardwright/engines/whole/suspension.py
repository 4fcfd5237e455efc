"""Takes a model, or a part of one, out of its engine's hands, and gives it back as the engine left it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright._compat.hook_tables import HookTable, hook_tables
from shardwright._compat.layers import DERIVED_ATTRIBUTES, refresh_flat_weights
from shardwright._compat.module_calls import CALL
from shardwright._compat.modules import parameter_table, replace_parameter_table
from shardwright.engines.additions import Added
from shardwright.engines.base import Engine, ParamInfo, param_info_of
from shardwright.engines.boundary import boundary_of
from shardwright.engines.whole.redirect import redirected, target_of
from shardwright.engines.whole.values import whole_parameter
from shardwright.errors import ShardwrightError
from shardwright.paths import display_path
from shardwright.transforms.override import Override

_MISSING = object()


def infos_in(part: nn.Module) -> list[ParamInfo]:
    """Returns the records of the part's parameters, but not of the whole ones that stand in for them."""
    return list(dict.fromkeys(info for param in part.parameters() if (info := param_info_of(param))))


@contextmanager
def shadowing(owner: object, **members: object) -> Iterator[None]:
    """Puts attributes on an object, in front of those of its class, and leaves no trace."""
    before = {name: vars(owner).get(name, _MISSING) for name in members}
    vars(owner).update(members)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _MISSING:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


class Suspension:
    """The suspended modules of one or more models. `resume` undoes everything, and takes no other rank."""

    def __init__(self, place: str) -> None:
        self.place = place  # what refusals call it
        self.wholes: dict[ParamInfo, torch.Tensor] = {}
        self.modules: set[nn.Module] = set()
        self.engines: list[Engine] = []
        self.interrupted: set[Engine] = set()  # a backward pass was refused after the engine had begun with it
        self.undo, self.locks = ExitStack(), ExitStack()

    def add(
        self, part: nn.Module, engines: list[Engine], fulls: dict[ParamInfo, torch.Tensor], device: torch.device
    ) -> None:
        """Suspends the part's modules. It empties `fulls`, the values of the parameters that are not whole yet."""
        self.engines = list(dict.fromkeys([*self.engines, *engines]))
        leaves = {info: leaf for engine in engines for info, leaf in engine.leaves()}
        for info in list(fulls):
            whole = self.wholes[info] = whole_parameter(info, fulls.pop(info))  # which copies a 4-bit weight
            for tensor in {info.tensor, leaves.get(info, info.tensor)} - {whole}:
                self.undo.enter_context(redirected(tensor, whole))
        modules = [module for module in part.modules() if module not in self.modules]
        self.modules.update(modules)
        for module in modules:
            self.undo.enter_context(self._whole_parameters(module))
            self.undo.enter_context(_plain(module, [engine.additions.by_module.get(module) for engine in engines]))
        for engine in engines:
            if all(info in self.wholes for info in infos_in(engine.module)):
                self._detach_boundary(engine, device)

    def lock(self) -> None:
        """Refuses from now on whatever would use the engines' own copy of the weights, which may be out of date."""
        for engine in self.engines:
            refuse = partial(self._refuse_engine, engine)
            names = ("call", "call_method", "editing", "stepping", "local_shard")
            self.locks.enter_context(shadowing(engine, **dict.fromkeys(names, refuse)))
            self.locks.enter_context(shadowing(engine.changes, follow=refuse, refresh=refuse))
            self.locks.enter_context(shadowing(engine.contents, have_changed=lambda: False))
            self.locks.enter_context(shadowing(engine.gradient_state, join=partial(self._refuse_backward, engine)))
            for path, module in engine.module.named_modules():
                if module not in self.modules and next(module.parameters(), None) is not None:
                    self.locks.enter_context(shadowing(module, **{CALL: partial(self._refuse_outside, path)}))

    def unlock(self) -> None:
        self.locks.close()

    def resume(self) -> None:
        self.unlock()
        self.undo.close()
        for engine in self.interrupted:
            engine.abandon_forward()

    def _detach_boundary(self, engine: Engine, device: torch.device) -> None:
        """The boundary goes on moving inputs and turning autocast on, as it does for a copy of the model."""
        if (boundary := boundary_of(engine.module)) is None:
            return
        fields = {"engine": None, "has_peers": False, "device": device, "param_dtypes": boundary.param_dtypes}
        self.undo.enter_context(shadowing(boundary, **fields))
        if boundary.moves_inputs:
            for module in {engine.prepared, *engine.module.modules()}:
                if vars(module).get("device") == engine.mesh.device:
                    self.undo.enter_context(shadowing(module, device=device))

    @contextmanager
    def _whole_parameters(self, module: nn.Module) -> Iterator[None]:
        """Engines answer reads through tables of their own. A plain one is kept, since DDP's wrapper shares it."""
        table = parameter_table(module)
        registered = dict(table.items())
        derived = {name: vars(module)[name] for name in DERIVED_ATTRIBUTES if name in vars(module)}
        if type(table) is not dict:
            replace_parameter_table(module, dict(registered))
        found = {name: param_info_of(param) for name, param in registered.items() if param is not None}
        infos = {name: info for name, info in found.items() if info is not None and info in self.wholes}
        parameter_table(module).update({name: self.wholes[info] for name, info in infos.items()})
        if isinstance(module, nn.RNNBase):
            refresh_flat_weights(module)
        try:
            yield
        finally:
            now = dict(parameter_table(module))
            for name, info in infos.items():
                if (param := now.get(name)) is not None and self._is_whole(param, info):
                    now[name] = registered[name]
            for name in [name for name in table if name not in now]:
                del table[name]
            for name, param in now.items():
                table[name] = param
            replace_parameter_table(module, table)
            vars(module).update(derived)

    def _is_whole(self, param: torch.Tensor, info: ParamInfo) -> bool:
        """A 4-bit weight's `.to()` gives a new parameter on the same memory, which peft's DoRA puts in its place."""
        whole = self.wholes[info]
        return target_of(param) is whole or (info.packing is not None and param.data_ptr() == whole.data_ptr())

    def _refuse_engine(self, engine: Engine, *_: Any, **__: Any) -> NoReturn:
        if any(info not in self.wholes for info in infos_in(engine.module)):
            raise ShardwrightError(
                f"only a part of this model is in {self.place}, and the rest cannot be used meanwhile.",
                "Give sw.unsharded() the whole model, or use the rest after the block.",
            )
        raise ShardwrightError(
            f"a prepared optimizer, an EMA or a checkpoint cannot be used inside {self.place}: they work on the "
            "shards, which get the model's values when it ends.",
            "Move the call out of the block. To read an average, enter ema.applied() first.",
        )

    def _refuse_backward(self, engine: Engine) -> NoReturn:
        self.interrupted.add(engine)
        raise ShardwrightError(
            f"the backward pass of a forward pass from before {self.place} cannot run inside it.",
            "Run both outside the block, or both inside it.",
        )

    def _refuse_outside(self, path: str, *_: Any, **__: Any) -> NoReturn:
        raise ShardwrightError(
            f"{display_path(path)} was called while only a part of the model is in {self.place}.",
            "Give sw.unsharded() the whole model, or use the rest after the block.",
        )


@contextmanager
def _plain(module: nn.Module, additions: list[Added | None]) -> Iterator[None]:
    """Hides what engines and the boundary have put on a module for the sake of sharded weights."""
    added = [each for each in additions if each is not None]
    names = {name for each in added for name in each.attributes}
    kind, attributes = type(module), vars(module)

    hidden = {name: value for name, value in attributes.items() if name in names or _guards_shards(name, value)}
    hidden = {name: value for name, value in hidden.items() if not _stays(value)}
    with ExitStack() as stack:
        for table in hook_tables(module):
            if keys := [key for each in added for key in each.hooks if key in table]:
                stack.callback(_remove_hooks(table, keys))
        for name, value in hidden.items():
            while isinstance(value, Override):
                value = attributes[name] = value.earlier
            if value is None or value is hidden[name]:  # and not the script's own, which ours stood in front of
                del attributes[name]
        stack.callback(attributes.update, hidden)
        if added:
            module.__class__ = added[0].own_class
            stack.callback(setattr, module, "__class__", kind)
        yield


def _guards_shards(name: str, value: object) -> bool:
    """Whether it is ours, and gathers or refuses. On whole weights the class's own method is right."""
    if isinstance(value, Override):
        return name != "forward"
    return name in ("__deepcopy__", "__reduce_ex__") and getattr(value, "__module__", "").startswith("shardwright.")


def _stays(value: object) -> bool:
    return isinstance(value, Override) and value.stays_when_unsharded


def _remove_hooks(table: HookTable, keys: list[int]) -> Callable[[], None]:
    """Returns the function that puts them back in their places. Hooks that were added meanwhile come last."""
    order = list(table)
    removed = {key: table.pop(key) for key in keys}

    def restore() -> None:
        hooks = {**table, **removed}
        table.clear()
        table.update({key: hooks[key] for key in (*order, *hooks) if key in hooks})

    return restore
