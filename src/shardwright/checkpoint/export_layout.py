"""The files and keys that a model's own library expects of an export. A checkpoint keeps this as data."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwright.engines.full_tensors import entries
from shardwright.paths import display_path
from shardwright.planning.formats import format_of
from shardwright.planning.tensor_info import TensorInfo
from shardwright.transforms.wrappers import unwrap


@dataclass
class ExportLayout:
    """What an export holds. The field names are a part of the checkpoint format."""

    keys: dict[str, str]  # in the file → in the model
    weights: list[str]  # the model's keys that `dtype=` applies to; buffers stay as they are
    stem: str = "model"
    configs: dict[str, str] = field(default_factory=dict)  # JSON text, by file name
    refusal: str = ""


def items_of(model: nn.Module) -> dict[str, Any]:
    items = entries(unwrap(model))
    return {key: value for key, value in items.items() if isinstance(value, (TensorInfo, torch.Tensor))}


def layout_of(model: nn.Module) -> ExportLayout:
    items, module = items_of(model), unwrap(model)
    params = {key: v.tensor if isinstance(v, TensorInfo) else v for key, v in items.items() if _is_parameter(v)}
    layout, bases = (
        ExportLayout(keys={key: key for key in items}, weights=list(params)),
        {kind.__name__ for kind in type(module).__mro__},
    )
    if "PeftModel" in bases:
        _as_adapter(module, items, params, layout)
    elif "PreTrainedModel" in bases:
        _as_transformers(module, items, layout)
    elif "ConfigMixin" in bases and "ModelMixin" in bases:
        config = {**json.loads(module.to_json_string()), "_class_name": _class_name(module)}  # type: ignore[operator]
        layout.stem, layout.configs = "diffusion_pytorch_model", {"config.json": json.dumps(config)}
    frozen = [key for key in layout.keys.values() if key in params and not params[key].requires_grad]
    if quantized := [key for key in frozen if format_of(params[key]).library_owned]:
        layout.refusal = (
            f"{display_path(quantized[0])} is quantized; export a peft adapter, or use the library's own saving"
        )
    return layout


def _is_parameter(value: Any) -> bool:
    return isinstance(value, (TensorInfo, nn.Parameter))


def _class_name(module: nn.Module) -> str:
    return next(kind.__name__ for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))


def _as_transformers(module: Any, items: dict[str, Any], layout: ExportLayout) -> None:
    """Adds the config, and leaves out the copies of tied parameters, which `from_pretrained` ties again."""
    for key, source in (getattr(module, "all_tied_weights_keys", None) or {}).items():
        if key in items and items[key] is items.get(source):
            del layout.keys[key]
    config = {**json.loads(module.config.to_json_string()), "architectures": [_class_name(module)]}
    layout.configs = {"config.json": json.dumps(config)}
    if module.can_generate() and getattr(module, "generation_config", None) is not None:
        layout.configs["generation_config.json"] = module.generation_config.to_json_string()


def _as_adapter(module: Any, items: dict[str, Any], params: dict[str, torch.Tensor], layout: ExportLayout) -> None:
    from peft import get_peft_model_state_dict

    config, layout.stem = copy.copy(module.active_peft_config), "adapter_model"
    if config.is_prompt_learning:
        layout.refusal = "peft computes a prompt adapter's weights as it saves them; use its save_pretrained()"
        return
    stand_ins = {key: torch.empty(value.shape, device="meta") for key, value in items.items()}
    origins = {id(value): key for key, value in stand_ins.items()}
    chosen = get_peft_model_state_dict(module, stand_ins, module.active_adapter, save_embedding_layers=False)
    if any(id(value) not in origins for value in chosen.values()):
        layout.refusal = "peft computes this adapter's weights as it saves them; use its save_pretrained()"
        return
    layout.keys = {key: origins[id(value)] for key, value in chosen.items()}
    covered = {id(items[key]) for key in layout.keys.values()}
    layout.keys |= {key: key for key, param in params.items() if param.requires_grad and id(items[key]) not in covered}
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or module.get_base_model().__dict__.get(
        "name_or_path"
    )
    settings = {name: sorted(value) if isinstance(value, set) else value for name, value in config.to_dict().items()}
    layout.configs = {"adapter_config.json": json.dumps(settings)}
