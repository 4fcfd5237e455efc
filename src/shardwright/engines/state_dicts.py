"""`load_state_dict` and `state_dict` of a prepared model and its submodules, where the weights may be sharded."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from shardwright.engines.base import Engine, ParamInfo, param_info_of
from shardwright.engines.contents import survey_prepared
from shardwright.engines.four_bit_state import with_bytes
from shardwright.engines.full_tensors import holds_shards, write
from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor, local_tensor
from shardwright.transforms.override import Override


def guard_state_dicts(engine: Engine) -> None:
    """Lets the model and its parts load full tensors, and refuses what would take shards for the weights."""
    root = engine.module
    LoadStateDict(root, "load_state_dict")
    if not engine.capabilities.shards_params:
        return
    for module in root.modules():
        if any(True for _ in module.parameters(recurse=module is root)):
            vars(module).update(__deepcopy__=refuse_copy, __reduce_ex__=refuse_copy)
        has_own_loading = type(module).load_state_dict is not nn.Module.load_state_dict
        if "load_state_dict" not in vars(module) and not has_own_loading and holds_shards(module):
            LoadStateDict(module, "load_state_dict")
    if not engine.capabilities.uses_dtensors:
        _StateDict(root, "state_dict")


def refuse_copy(*_: Any) -> None:
    raise ShardwrightError(
        "a model with sharded weights cannot be copied or pickled: each rank holds only parts.",
        "Use sw.EMA for an average, sw.export or sw.save to store it, or copy it inside `with sw.unsharded(model):`.",
    )


class LoadStateDict(Override):
    """Lets a module with sharded parameters load full tensors."""

    def __call__(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        is_sharded = holds_shards(self.module)
        if not (assign or is_sharded) or not isinstance(state_dict, Mapping):
            return self.__wrapped__(state_dict, strict, assign)
        found = [(each, param_info_of(each.tensor)) for each in survey_prepared(self.module)]
        infos = {key: info for each, info in found if info for key in each.fqns}
        if assign and not infos.keys().isdisjoint(state_dict):
            raise ShardwrightError(
                "load_state_dict(assign=True) would replace prepared weights.",
                "Leave assign out, or with peft, low_cpu_mem_usage.",
            )
        if is_sharded:
            return _load_full_tensors(self.module, infos, state_dict, strict, assign)
        return self.__wrapped__(state_dict, strict, assign)


def _load_full_tensors(
    module: nn.Module, infos: dict[str, ParamInfo], given: Mapping[str, Any], strict: bool, assign: bool
) -> Any:
    """Has each rank take its shard of the full tensors, and leaves the other entries to torch."""
    state, taken = with_bytes(given, infos), {}
    title = f"Error(s) in loading state_dict for {type(module).__name__}"
    for key, info in infos.items():
        value = state.get(key)
        if not (isinstance(value, torch.Tensor) and info.engine.capabilities.shards_params):
            continue
        if value.shape != info.shape and info.spec.is_sharded:  # torch would quote ZeRO-3's empty shape
            raise RuntimeError(f"{title}: size mismatch for {key}: {value.shape} for a parameter of {info.shape}.")
        if value.shape == info.shape and not is_dtensor(value):
            taken[key] = local_tensor(state.pop(key))
    with ExitStack() as stack, torch.no_grad():
        for engine in dict.fromkeys(info.engine for info in infos.values()):
            stack.enter_context(engine.editing())
        report = nn.Module.load_state_dict(module, state, strict=False, assign=assign)
        report.missing_keys[:] = [key for key in report.missing_keys if key not in taken]
        fits = not (strict and (report.missing_keys or report.unexpected_keys))
        if fits:
            for key, value in taken.items():
                write(infos[key], value)
    if not fits:  # only now, so that the engine has left `editing` in order
        raise RuntimeError(f"{title}: {report}")
    return report


class _StateDict(Override):
    """Refuses a state dict that would hold empty tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # That is how `entries` comes here from a container, and it gets the parameters themselves.
        is_listing = kwargs.get("keep_vars") and kwargs.get("destination") is not None
        if is_listing or not holds_shards(self.module):
            return self.__wrapped__(*args, **kwargs)
        raise ShardwrightError(
            "state_dict() would give this rank's shards, not the weights.",
            "Call sw.export(model, path) or sw.state_dict(model), on every rank. Or use sw.unsharded(model).",
        )
