"""Has peft put its adapters on one layer. Its public calls take a whole model.

The module imports peft only when it is given something that peft made.
"""

import copy
from typing import Any

import torch
from torch import nn

from shardwright._compat.probes import require


def add_adapter(target: nn.Module, model: nn.Module, key: str, name: str, config: Any, parameter: str | None) -> Any:
    """Returns `target` with the adapter that peft would give it at `key` in `model`, which is only read.

    `parameter` names the tensor of a layer that LoRA's `target_parameters` chose.
    """
    from peft import PEFT_TYPE_TO_TUNER_MAPPING

    # The constructor would adapt the whole model. The model's own tuner, if it has one, must stay as it is.
    tuner: Any = object.__new__(PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type])
    nn.Module.__init__(tuner)
    config = copy.copy(config)
    vars(config).pop("target_modules_to_tie", None)  # a tied adapter would be initialized in the model's own memory
    tuner.model, tuner.peft_config, tuner.active_adapter = model, {name: config}, name
    child = key.rpartition(".")[2]
    parent = nn.Module()
    parent.add_module(child, target)
    where = {"current_key": f"{key}.{parameter}", "parameter_name": parameter} if parameter else {"current_key": key}
    tuner._create_and_replace(config, name, target, child, parent, **where)
    return parent.get_submodule(child)


def changes_base_later(layer: nn.Module) -> bool:
    """Whether the layer was built on the meta device, and will cut its base at the first forward, as KaSA does."""
    return bool(vars(layer).get("_lora_kasa_truncation_deferred"))


def check() -> None:
    from peft import LoraConfig

    with torch.device("meta"):
        base, config = nn.Linear(4, 4), LoraConfig(r=1, rank_pattern={"proj": 2})
        layer = add_adapter(base, nn.Sequential(base), "block.proj", "first", config, None)
    require(layer.base_layer is base and layer.r == {"first": 2}, "a tuner adapts one layer, and goes by its key")
