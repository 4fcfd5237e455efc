"""Finds the places where peft has adapted a model, and builds each again, apart from the model, on other base weights.

A *site* is an adapted layer or a prompt encoder. Its *base* is the module that peft built it from, and its *own*
tensors are all the others.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.modules import buffer_table, child_table, parameter_table
from shardwright._compat.peft_layers import add_adapter, changes_base_later
from shardwright.paths import ancestors, join
from shardwright.planning.survey import Survey

_FROM_DATA = ("corda", "astra", "lora_ga")


@dataclass(frozen=True, kw_only=True, eq=False)
class Site:
    fqn: str
    module: nn.Module
    base: nn.Module  # or an adapted layer around it
    configs: list[Any]  # of its adapters
    build: Callable[[nn.Module], nn.Module]  # makes a module like `module` from a copy of `base`
    shares_state: bool = False  # its tuner makes a part of it, for all layers at once
    obstacle: str = ""  # why `build` would not give the start that peft gives

    @property
    def method(self) -> str:
        return " and ".join(map(_method, self.configs))

    @property
    def is_plain_lora(self) -> bool:
        """Whether `reset_lora_parameters` gives its whole start."""
        default = all(config.peft_type == "LORA" and config.init_lora_weights is True for config in self.configs)
        return default and not any(getattr(layer, "lora_variant", None) for layer in _chain(self.module))

    @property
    def is_pissa(self) -> bool:
        return all(str(getattr(config, "init_lora_weights", "")).startswith("pissa") for config in self.configs)


def find_sites(survey: Survey) -> list[Site]:
    if "peft" not in sys.modules:
        return []
    modules = survey.by_fqn
    layers = {fqn: module for fqn, module in modules.items() if _is_adapted(module)}
    sites = [_layer_site(fqn, modules) for fqn in layers if layers.keys().isdisjoint(ancestors(fqn)[1:])]
    for fqn, module in modules.items():
        if "prompt_encoder" in child_table(module) and "prompt_tokens" in vars(module):
            sites += _prompt_sites(fqn, module)
    return [site for site in sites if site is not None]


def bare_copy(module: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """Returns a copy of the module without adapters, which holds `replace(tensor)` for each registered tensor."""
    while _is_adapted(module):
        module = module.base_layer
    new: nn.Module = object.__new__(type(module))
    vars(new).update({k: copy.copy(v) if isinstance(v, (dict, set, list)) else v for k, v in vars(module).items()})
    for table in (parameter_table(new), buffer_table(new)):
        table.update({name: replace(tensor) for name, tensor in table.items() if tensor is not None})
    children = child_table(new)
    children.update({name: bare_copy(child, replace) for name, child in children.items() if child is not None})
    return new


def refresh_magnitudes(module: nn.Module) -> None:
    """Has DoRA compute its magnitudes again, from the present values of the base and of both factors."""
    layer: Any
    for layer in list(module.modules()):
        for name in list(getattr(layer, "lora_magnitude_vector", None) or ()):
            layer.lora_variant[name].init(layer, adapter_name=name, config=None)


def _is_adapted(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return isinstance(module, BaseTunerLayer) and "base_layer" in child_table(module)


def _chain(module: Any) -> list[Any]:
    """Returns the adapted layers that wrap one base, the innermost first."""
    return [*_chain(module.base_layer), module] if _is_adapted(module) else []


def _method(config: Any) -> str:
    """Names the method as its config does."""
    settings = [name for name in ("use_dora", "kasa_config") if getattr(config, name, None)]
    if (start := getattr(config, "init_lora_weights", True)) is not True:
        settings.append(f"init_lora_weights={start!r}")
    return type(config).__name__ + (f"({', '.join(settings)})" if settings else "")


def _layer_site(fqn: str, modules: dict[str, nn.Module]) -> Site | None:
    from peft import PEFT_TYPE_TO_TUNER_MAPPING

    top = next((above for above in ancestors(fqn)[1:] if _has_configs(modules.get(above))), None)
    if top is None:  # the layer was built by hand
        return None
    model, module, key = modules[top], modules[fqn], fqn[len(top) :].lstrip(".")
    configs: dict[str, Any] = vars(model)["peft_config"]
    if "trainable_tokens_delta" in child_table(module):
        return _token_site(fqn, module, configs)
    adapters = [(layer, name) for layer in _chain(module) for name in configs if _has_adapter(layer, name)]
    used = [configs[name] for _, name in adapters]

    def build(target: nn.Module) -> nn.Module:
        for layer, name in adapters:
            target = add_adapter(target, model, key, name, configs[name], vars(layer).get("parameter_name"))
        return target

    tuners = [PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type] for config in used]
    obstacle = ""
    if any(getattr(config, "init_lora_weights", None) in _FROM_DATA for config in used):
        obstacle = "it starts from what the loaded model computes on data"
    elif any(key.rpartition(".")[2] in (getattr(config, "target_modules_to_tie", None) or ()) for config in used):
        obstacle = "it is tied to the adapter of another layer"
    elif changes_base_later(module):
        obstacle = "it would change its base at the first forward"
    return Site(
        fqn=fqn,
        module=module,
        base=module,
        configs=used,
        build=build,
        shares_state=any(getattr(tuner, "uses_shared_state", False) for tuner in tuners),
        obstacle=obstacle,
    )


def _has_configs(module: nn.Module | None) -> bool:
    return module is not None and isinstance(vars(module).get("peft_config"), dict)


def _has_adapter(layer: Any, name: str) -> bool:
    tables = (getattr(layer, attribute, None) for attribute in layer.adapter_layer_names)
    return any(isinstance(table, (nn.ModuleDict, nn.ParameterDict)) and name in table for table in tables)


def _token_site(fqn: str, module: Any, configs: dict[str, Any]) -> Site | None:
    """Trainable tokens, which start as rows of the embedding. LoRA adds them too, without their own tuner."""
    from peft import TrainableTokensConfig

    if module.tied_adapter:  # it holds the tensors of the layer that it is tied to
        return None

    def build(base: nn.Module) -> nn.Module:
        layer = type(module)(base, next(iter(module.token_indices)))
        for name, indices in module.token_indices.items():
            layer.update_layer(name, token_indices=indices, init_weights=getattr(configs[name], "init_weights", True))
        return layer

    return Site(fqn=fqn, module=module, base=module, configs=[TrainableTokensConfig()], build=build)


class _Prompt(nn.Module):
    """What a `PeftModel` holds for one prompt, as one module."""

    def __init__(self, encoder: nn.Module, tokens: torch.Tensor) -> None:
        super().__init__()
        self.encoder, self.tokens = encoder, tokens


def _prompt_sites(fqn: str, model: Any) -> Iterator[Site]:
    def build(name: str, embeddings: nn.Module) -> nn.Module:
        config, kind = copy.deepcopy(model.peft_config[name]), type(model.prompt_encoder[name])
        takes_embeddings = config.peft_type in ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "CPT")
        encoder = kind(config, embeddings) if takes_embeddings else kind(config)
        return _Prompt(encoder, torch.arange(len(model.prompt_tokens[name])))

    for name, encoder in model.prompt_encoder.items():
        yield Site(
            fqn=join(fqn, f"prompt_encoder.{name}"),
            module=_Prompt(encoder, model.prompt_tokens[name]),
            base=model.word_embeddings or nn.Module(),
            configs=[model.peft_config[name]],
            build=partial(build, name),
        )
