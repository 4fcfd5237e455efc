"""Builds a transformers model of a given class from its config. Only the `Auto` classes have a public call for it."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardwright._compat.probes import require_attributes


def is_pretrained_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, PreTrainedModel)


def build_from_config(kind: Any, config: Any) -> nn.Module:
    """Unlike `kind(config)`, it builds the model in the config's dtype."""
    return kind._from_config(config)


def check() -> None:
    require_attributes(PreTrainedModel, "_from_config")
