"""Finds a model's linear layers, and what keeps one from being split."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwright._compat.modules import child_table, parameter_table
from shardwright._compat.pretrained import is_dispatched
from shardwright.paths import ancestors, join
from shardwright.planning.plan import ModelPlan
from shardwright.planning.shards import can_replace_with_shard
from shardwright.planning.tensor_info import TensorInfo

_WRAPPED = ("base_layer", "original_module")  # the children under which peft keeps the layer that it adapts


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A linear layer as the model calls it, which may be peft's wrapper around one."""

    fqn: str
    base: str  # the FQN of the module that has the weight
    inputs: int
    outputs: int
    is_transposed: bool  # its weight has a row for each input, as GPT-2's has
    adapters: tuple[tuple[str, str], ...] = ()  # the FQNs of each LoRA adapter's two layers
    has_dropout: bool = False
    obstacle: str = ""  # why it cannot be split


def find_layers(model: ModelPlan, double: dict[str, nn.Module]) -> dict[str, Layer]:
    """Returns the layers by FQN. `double` holds the modules of the model's double, which may be run."""
    modules = model.survey.by_fqn
    transposed = _linear_modules(double)
    infos: dict[nn.Module, list[TensorInfo]] = {}
    for info in model.tensors:
        for owner, _ in info.owners:
            infos.setdefault(owner, []).append(info)

    layers: dict[str, Layer] = {}
    for fqn, module in modules.items():
        base = _base_of(fqn, modules)
        if base not in transposed or not layers.keys().isdisjoint(ancestors(fqn)):
            continue
        shape = double[base].get_parameter("weight").shape
        outputs, inputs = reversed(shape) if transposed[base] else shape
        adapters = _lora_layers(fqn, module) if base == join(fqn, "base_layer") else None
        held = [info for inner in module.modules() for info in infos.get(inner, ())]
        obstacle = storage_obstacle(held)
        if base != fqn and adapters is None:
            obstacle = obstacle or "of peft's adapters, only plain LoRA is split"
        layers[fqn] = Layer(
            fqn=fqn,
            base=base,
            inputs=inputs,
            outputs=outputs,
            is_transposed=transposed[base],
            adapters=adapters or (),
            has_dropout=any(isinstance(inner, nn.Dropout) and inner.p > 0 for inner in module.modules()),
            obstacle=obstacle,
        )
    return layers


def storage_obstacle(infos: Iterable[TensorInfo]) -> str:
    for info in infos:
        if not info.format.shardable:
            return "its weight is 4-bit" if info.four_bit else f"its weight is {info.format.name}"
        if info.kind == "parameter" and not can_replace_with_shard(info):
            return "its weight is also held outside the layer"
    return ""


def is_patched(module: nn.Module) -> bool:
    """Whether the script has replaced this one module's forward, which a double does not follow."""
    forward = vars(module).get("forward")
    if forward is None or is_dispatched(module):  # accelerate's dispatch, which `prepare` removes
        return False
    return not type(forward).__module__.startswith("shardwright.")


def _base_of(fqn: str, modules: dict[str, nn.Module]) -> str:
    for name in _WRAPPED:
        if join(fqn, name) in modules:
            return _base_of(join(fqn, name), modules)
    return fqn


def _lora_layers(fqn: str, wrapper: Any) -> tuple[tuple[str, str], ...] | None:
    """Returns None unless the wrapper adds nothing but B(A(x)) for each adapter."""
    children = child_table(wrapper)
    if not {"lora_A", "lora_B"} <= children.keys() or vars(wrapper).get("lora_variant"):
        return None
    others = [
        name for name, _ in wrapper.named_parameters() if not name.startswith(("base_layer.", "lora_A.", "lora_B."))
    ]
    if others or any(type(each) is not nn.Linear for each in (*wrapper.lora_A.children(), *wrapper.lora_B.children())):
        return None
    return tuple((join(fqn, f"lora_A.{name}"), join(fqn, f"lora_B.{name}")) for name in wrapper.lora_A)


def _linear_modules(double: dict[str, nn.Module]) -> dict[str, bool]:
    """Returns whether each linear module's weight is transposed. Of any class but torch's, the smallest is tried."""
    by_class: dict[type, list[str]] = {}
    for fqn, module in double.items():
        params = parameter_table(module)
        weight = params.get("weight")
        is_matrix = weight is not None and weight.dim() == 2 and not isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        if is_matrix and params.keys() <= {"weight", "bias"} and not child_table(module):
            by_class.setdefault(type(module), []).append(fqn)
    found: dict[str, bool] = {}
    for fqns in by_class.values():
        smallest = min((double[fqn] for fqn in fqns), key=lambda module: module.get_parameter("weight").numel())
        transposed = False if type(smallest).forward is nn.Linear.forward else _observe_product(smallest)
        if transposed is not None:
            found |= dict.fromkeys(fqns, transposed)
    return found


def _observe_product(module: nn.Module) -> bool | None:
    """Returns whether the module multiplies by its weight's transpose, or None if it is not linear."""
    params = parameter_table(module)
    made_up, bias = module.get_parameter("weight"), params.get("bias")
    weight = params["weight"] = torch.rand(made_up.shape) - 0.5  # since a made-up square matrix is symmetric
    try:
        for transposed, matrix in ((False, weight.T), (True, weight)):
            x = torch.randn(2, 3, len(matrix))
            try:
                if torch.allclose(module(x), x @ matrix + (0 if bias is None else bias), rtol=1e-3, atol=1e-3):
                    return transposed
            except Exception:  # it is the model's code, and takes or returns something else
                continue
        return None
    finally:
        params["weight"] = made_up
