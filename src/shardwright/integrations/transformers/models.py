"""Undoes what `from_pretrained` did to a model for another engine or device than ours."""

import importlib

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from shardwright._compat.zero_init import make_whole
from shardwright.engines.boundary import engine_of
from shardwright.integrations.tp_plan import require_not_split
from shardwright.options.reading import warn_once


def load_models_whole() -> None:
    """From now on, a ZeRO-3 config does not make `from_pretrained` build models in shards of DeepSpeed's own."""
    deepspeed.unset_hf_deepspeed_config()
    deepspeed.set_hf_deepspeed_config = lambda config: None


def make_plain(model: nn.Module, device: torch.device) -> None:
    """Gets a model ready for the pipeline, before it leaves the host. Every rank calls it."""
    if not engine_of(model):
        require_not_split(model)
        make_whole(model)
        _leave_out_unknown_kernels(model, device)


def _leave_out_unknown_kernels(model: nn.Module, device: torch.device) -> None:
    """The Hub's kernels are on by default, and `train()` then raises on a device that they do not know."""
    pretrained = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    users = [module for module in pretrained if getattr(module, "use_kernels", False)]
    if not users:
        return
    kernels = importlib.import_module("kernels")
    try:
        kernels.kernelize(nn.Identity(), mode=kernels.Mode.INFERENCE, device=device.type)
    except ValueError:
        warn_once(f"the package kernels has none for {device.type}, so use_kernels is turned off.")
        for module in users:
            module.use_kernels = False
