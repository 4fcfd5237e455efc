"""Builds the model that `shardwright explain` is given the name of, on the meta device."""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright._compat.pretrained import CONFIG_CLASS
from shardwright.errors import ShardwrightError

_CONFIGS = ("config.json", "unet/config.json", "transformer/config.json")  # a pipeline's denoiser has a subfolder


def build(name: str) -> Any:
    """Returns a model, or whatever the named function returns."""
    module, colon, function = name.rpartition(":")
    try:
        with torch.device("meta"):
            if not colon or os.path.exists(name):
                config = _read_config(name)
                return _from_diffusers(config) if CONFIG_CLASS in config else _from_transformers(name)
            sys.path.insert(0, os.getcwd())
            names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
            return names[function]()
    except Exception as error:
        raise ShardwrightError(
            f"{name} cannot be built ({type(error).__name__}: {error}).",
            "Name a config of transformers or diffusers (this needs that library), or a function that returns a model.",
        ) from error


def _read_config(name: str) -> dict[str, Any]:
    if os.path.exists(name):
        found = next((path for path in (Path(name), *(Path(name, each) for each in _CONFIGS)) if path.is_file()), None)
        return json.loads(found.read_bytes()) if found else {}
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for each in _CONFIGS:
        try:
            return json.loads(Path(hf_hub_download(name, each)).read_bytes())
        except EntryNotFoundError:
            continue
    return {}


def _from_diffusers(config: dict[str, Any]) -> nn.Module:
    import diffusers

    return getattr(diffusers, config[CONFIG_CLASS]).from_config(config)


def _from_transformers(name: str) -> nn.Module:
    import transformers

    from shardwright._compat.from_config import build_from_config, is_pretrained_class

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if is_pretrained_class(kind):
        return build_from_config(kind, config)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(config)
