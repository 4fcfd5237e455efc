"""The files and keys that a model's own library expects of an export. A checkpoint keeps this as data."""

import json
import warnings
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.pretrained import CONFIG_CLASS, has_added_adapter
from shardwright.checkpoint.stand_in import own_class, stand_in
from shardwright.engines.full_tensors import entries
from shardwright.engines.libraries import inherits
from shardwright.paths import display_path
from shardwright.planning.formats import TensorFormat, format_of
from shardwright.planning.tensor_info import TensorInfo
from shardwright.transforms.wrappers import unwrap

_IN_PROCESS = "build the model, load() the checkpoint into it, and call sw.export()"

# By model, adapter and vocabulary size. peft may ask the Hub to decide it, which no save should do a second time.
_saves_embeddings: "weakref.WeakKeyDictionary[nn.Module, dict[tuple[str, Any], bool]]" = weakref.WeakKeyDictionary()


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
    layout = ExportLayout(keys={key: key for key in items}, weights=list(params))
    if inherits(module, "peft", "PeftModel") or has_added_adapter(module):
        try:
            _as_adapter(module, items, params, layout)
        except _NeedsValues:
            layout.refusal = f"its library computes this adapter's file as it saves it; {_IN_PROCESS}"
        except Exception as error:  # no checkpoint may fail for the sake of a later export
            layout.refusal = f"peft could not list its adapter ({type(error).__name__}: {error}); {_IN_PROCESS}"
    elif inherits(module, "transformers", "PreTrainedModel"):
        _as_transformers(module, items, layout)
    elif inherits(module, "diffusers", "ConfigMixin") and inherits(module, "diffusers", "ModelMixin"):
        config = {**json.loads(module.to_json_string()), CONFIG_CLASS: own_class(module).__name__}  # type: ignore[operator]
        layout.stem, layout.configs = "diffusion_pytorch_model", {"config.json": json.dumps(config)}
    frozen = [key for key in layout.keys.values() if key in params and not params[key].requires_grad]
    quantized = [key for key in frozen if _format(items[key]).library_owned]
    if quantized and not layout.refusal:
        layout.refusal = (
            f"{display_path(quantized[0])} is quantized; export a peft adapter, or use the library's own saving"
        )
    return layout


def _format(value: Any) -> TensorFormat:
    return value.format if isinstance(value, TensorInfo) else format_of(value)


def _is_parameter(value: Any) -> bool:
    return isinstance(value, (TensorInfo, nn.Parameter))


def _as_transformers(module: Any, items: dict[str, Any], layout: ExportLayout) -> None:
    """Adds the config, and leaves out the copies of tied parameters, which `from_pretrained` ties again."""
    for key, source in (getattr(module, "all_tied_weights_keys", None) or {}).items():
        if key in items and items[key] is items.get(source):
            del layout.keys[key]
    config = {**json.loads(module.config.to_json_string()), "architectures": [own_class(module).__name__]}
    layout.configs = {"config.json": json.dumps(config)}
    if module.can_generate() and getattr(module, "generation_config", None) is not None:
        layout.configs["generation_config.json"] = module.generation_config.to_json_string()


class _NeedsValues(Exception):
    """The adapter's file is more than a choice of the model's tensors."""


def _no_values(_key: str) -> torch.Tensor:
    raise _NeedsValues


def _as_adapter(module: Any, items: dict[str, Any], params: dict[str, torch.Tensor], layout: ExportLayout) -> None:
    """Describes the active adapter, for an export from a checkpoint. A live model's is written by its library."""
    model, layout.stem = stand_in(module, _no_values), "adapter_model"
    if inherits(model, "peft", "PeftModel"):
        name, base, prefix = model.active_adapter, model.get_base_model(), ""
    elif inherits(model, "transformers", "PreTrainedModel"):
        name, base, prefix = model.active_adapters()[0], model, "base_model.model."
    else:
        raise _NeedsValues
    state = model.state_dict(keep_vars=True)
    origins = {id(value): key for key, value in reversed(state.items())}
    chosen = _adapter_state(module, model, state, name)
    if any(id(value) not in origins for value in chosen.values()):
        raise _NeedsValues
    layout.keys = {prefix + key: origins[id(value)] for key, value in chosen.items()}
    covered = {id(items[key]) for key in layout.keys.values()}
    trained = [key for key, param in params.items() if param.requires_grad and id(items[key]) not in covered]
    layout.keys |= {prefix + key: key for key in trained}
    config = model.peft_config[name]
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    settings = {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
    if config.task_type is None:
        settings["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    layout.configs = {"adapter_config.json": json.dumps(settings)}


def _adapter_state(module: nn.Module, model: Any, state: dict[str, Any], name: str) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    choose = partial(get_peft_model_state_dict, model, state, name)
    known = _saves_embeddings.setdefault(module, {})
    case = name, getattr(getattr(model, "config", None), "vocab_size", None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they speak of a file that is not being written
        if case not in known:
            known[case] = choose(save_embedding_layers="auto").keys() != choose(save_embedding_layers=False).keys()
        return choose(save_embedding_layers=known[case])
