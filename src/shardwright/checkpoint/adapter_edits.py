"""peft's work on sharded base weights: adding an adapter, merging one, and taking them all off.

One layer at a time is given its full weights while peft's own code runs, and each rank then keeps its shard of the
result. So it works for any of peft's methods, and no rank holds more than a layer.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright._compat.modules import parameter_table, replace_parameter_table
from shardwright._compat.pretrained import ADAPT_LAYER
from shardwright.checkpoint.fetching import fetch_locally
from shardwright.checkpoint.stand_in import deferred, stand_in
from shardwright.distributed.attendance import require_all_ranks
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.boundary import Boundary, boundary_of, extend
from shardwright.engines.full_tensors import entries, gather_to_all, holds_shards, sharded_info, write
from shardwright.engines.libraries import inherits
from shardwright.engines.whole.values import whole_parameter
from shardwright.errors import ShardwrightError
from shardwright.planning.four_bit import Packing
from shardwright.planning.tensor_info import TensorInfo
from shardwright.step.changes import changes_of
from shardwright.transforms.override import Override

_ADAPTER_LOADERS = ("peft.", "transformers.integrations.peft", "transformers.core_model_loading")


def guard_adapter_edits(engine: Engine) -> None:
    boundary = boundary_of(engine.module)
    if boundary is None or not engine.capabilities.shards_params:
        return
    for module in engine.module.modules():
        guards: dict[str, type[_Guard]] = {}
        if inherits(module, "peft", "BaseTunerLayer"):
            guards = {"merge": _Merge, "unmerge": _Merge}
        elif inherits(module, "peft", "BaseTuner"):
            guards = {"merge_and_unload": _Unload, "unload": _Unload, "inject_adapter": _Inject, ADAPT_LAYER: _Adapt}
        for name, kind in guards.items():
            _guard(kind, module, name, boundary)
        if engine.capabilities.uses_dtensors:
            continue
        if module is engine.module or "peft_config" in vars(module) or inherits(module, "peft", "PeftModel"):
            _guard(_Keys, module, "state_dict", boundary)
        if inherits(module, "peft", "ModulesToSaveWrapper"):
            for saved in module.get_submodule("modules_to_save").children():
                _guard(_Keys, saved, "state_dict", boundary)


def _guard(kind: type["_Guard"], module: nn.Module, name: str, boundary: Boundary) -> None:
    if not isinstance(vars(module).get(name), kind):
        kind(module, name, boundary)


class _Guard(Override):
    def __init__(self, module: nn.Module, name: str, boundary: Boundary) -> None:
        super().__init__(module, name)
        self.boundary = boundary


class _Merge(_Guard):
    """Runs a layer's `merge` or `unmerge` on its full weights."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        infos = _sharded_in(self.module)
        if not infos or self.boundary.inside or in_backward():  # a layer may merge for one forward, while gathered
            return self.__wrapped__(*args, **kwargs)
        hint = "Merge on every rank, or on one inside `with sw.unsharded(model):`."
        require_all_ranks(infos[0].engine.mesh.control, "merging an adapter", hint)
        with torch.inference_mode(False), torch.no_grad(), _with_full_weights(self.module, infos):
            return self.__wrapped__(*args, **kwargs)


class _Inject(_Guard):
    """Adds an adapter. Meanwhile, peft may copy the modules that the adapter is to train whole."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        engine = self.boundary.engine
        if engine is None or not holds_shards(self.module):
            return self.__wrapped__(*args, **kwargs)
        require_all_ranks(engine.mesh.control, "adding an adapter", "Add or load it on every rank.")
        before = {module: vars(module).get("__deepcopy__") for module in self.module.modules()}
        for module in before:
            vars(module)["__deepcopy__"] = partial(_full_copy, module, engine.mesh.device)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            for module, earlier in before.items():
                del vars(module)["__deepcopy__"]
                if earlier:
                    vars(module)["__deepcopy__"] = earlier
            guard_adapter_edits(engine)


def _full_copy(module: nn.Module, device: torch.device, _memo: Any) -> nn.Module:
    """Returns a copy with plain, full parameters. All ranks call it."""
    params = dict(module.named_parameters())

    def fetch(key: str) -> torch.Tensor:
        info = sharded_info(params[key])
        return gather_to_all(info).cpu() if info else fetch_locally(params[key])

    twin = stand_in(module, fetch, with_four_bit=True)
    del vars(twin)["to"]
    for inner in twin.modules():
        vars(inner).pop("__deepcopy__", None)
    return copy.deepcopy(twin).to(device)


class _Adapt(_Guard):
    """Gives one layer a new adapter, which may start from the layer's weights, as DoRA's and PiSSA's do."""

    def __call__(self, config: Any, adapter_name: str, target: nn.Module, *args: Any, **kwargs: Any) -> Any:
        adapt: Callable[[], Any] = partial(self.__wrapped__, config, adapter_name, target, *args, **kwargs)
        infos = _sharded_in(target)
        if not infos:
            return adapt()
        changes_of(infos[0].engine).refuse_in_split_region(target, f"the adapter {adapter_name!r}")
        with torch.inference_mode(False), torch.no_grad(), _with_full_weights(target, infos):
            return adapt()


def _sharded_in(module: nn.Module) -> list[ParamInfo]:
    return list(dict.fromkeys(filter(None, map(sharded_info, module.parameters()))))


@contextmanager
def _with_full_weights(layer: nn.Module, infos: list[ParamInfo]) -> Iterator[None]:
    """Gives the layer's modules plain parameters inside the block, and writes their values to the shards after it."""
    full = {info: whole_parameter(info, gather_to_all(info)) for info in infos}
    tables = {module: parameter_table(module) for module in layer.modules()}
    slots = {module: {name: sharded_info(param) for name, param in table.items()} for module, table in tables.items()}
    for module, table in tables.items():
        plain = {name: full[info] if info else table[name] for name, info in slots[module].items()}
        replace_parameter_table(module, plain)
    before = {module: dict(parameter_table(module)) for module in tables}
    try:
        yield
    finally:  # a merge that fails at its second adapter has noted the first as merged
        values: dict[ParamInfo, torch.Tensor] = dict(full)
        for module, table in tables.items():
            for name, param in parameter_table(module).items():
                if param is not before[module].get(name):
                    info = slots[module].get(name)
                    if info and param is not None and _can_replace(param, info):
                        values[info] = param
                    else:
                        table[name] = param
            replace_parameter_table(module, table)
        with ExitStack() as stack:
            for engine in dict.fromkeys(info.engine for info in infos):
                stack.enter_context(engine.editing())
            for info, value in values.items():
                if info.packing is None:
                    write(info, value.detach())
                elif value.data_ptr() != full[info].data_ptr():  # peft replaces a 4-bit weight that it changes
                    info.packing = Packing.of(value)
                    write(info, info.packing.to_bytes(value))


def _can_replace(param: torch.Tensor, info: ParamInfo) -> bool:
    return info.packing.takes(param) if info.packing else param.shape == info.shape


class _Keys(_Guard):
    """Under ZeRO-3, gives peft a state dict to read keys and shapes from, as it does to load. The values refuse use."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if not caller.f_globals.get("__name__", "").startswith(_ADAPTER_LOADERS) or not holds_shards(self.module):
            return self.__wrapped__(*args, **kwargs)
        if caller.f_code.co_name == "get_peft_model_state_dict":  # now, and not once a file is half written
            _refuse_values()
        items = entries(self.module)
        infos = {value for value in items.values() if isinstance(value, TensorInfo)}
        hollow = {info: deferred(info, _refuse_values) for info in infos}
        return {key: hollow[value] if isinstance(value, TensorInfo) else value for key, value in items.items()}


def _refuse_values() -> NoReturn:
    raise ShardwrightError(
        "under ZeRO-3, the state dict that peft reads would give this rank's shards, not the weights.",
        "Use save_pretrained() or sw.export() on every rank, or make the call inside `with sw.unsharded(model):`.",
    )


class _Unload(_Guard):
    """Makes the model that `merge_and_unload` or `unload` returns run as the prepared model did."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, engine = self.__wrapped__(*args, **kwargs), self.boundary.engine
        if engine is None or not holds_shards(model):
            return model
        extend(self.boundary, model)
        changes = changes_of(engine)
        changes.refresh()
        changes.owners = {info: owners for info, owners in changes.owners.items() if info in changes.present}
        if self.name == "merge_and_unload":
            _note_untied_embeddings(model)
        return model


def _note_untied_embeddings(model: Any) -> None:
    """peft tells by their addresses that a saved module has ended the tie, and sharded weights have none."""
    if inherits(model, "transformers", "PreTrainedModel") and getattr(model.config, "tie_word_embeddings", False):
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        first, second = (sharded_info(getattr(layer, "weight", None)) for layer in layers)
        if first and second and first is not second:
            model.config.tie_word_embeddings = False
