"""The flags of `shardwright explain` that give a model on the meta device 4-bit layers and LoRA adapters."""

import argparse
import importlib.util
from typing import Any

from torch import nn

from shardwright._compat.pretrained import fp32_modules
from shardwright.errors import ShardwrightError
from shardwright.options import values

_FLAGS = ("quantize", "double_quant", "lora_rank", "lora_targets")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("QLoRA")
    group.add_argument("--quantize", choices=("nf4", "fp4"), help="4-bit linear layers; default: as the config says")
    group.add_argument("--4bit", dest="quantize", action="store_const", const="nf4", help="short for --quantize nf4")
    group.add_argument("--double-quant", action="store_true", help="quantize their scales too")
    group.add_argument(
        "--lora-rank", "--lora", metavar="R", help="freeze the model, and add LoRA adapters of this rank"
    )
    group.add_argument("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj; default: all linear layers")


def refuse_model_flags(chosen: argparse.Namespace) -> None:
    """An optimizer that was built with the model would hold the weights that the flags replace."""
    if given := [flag for flag in _FLAGS if getattr(chosen, flag)]:
        raise ShardwrightError(
            f"--{given[0].replace('_', '-')} changes one model, and {chosen.model} returns several objects.",
            "Return the model alone, or quantize and adapt it in that function.",
        )


def apply_model_flags(model: Any, chosen: argparse.Namespace) -> Any:
    """Returns the model as `from_pretrained` with a `BitsAndBytesConfig`, and then `get_peft_model`, would leave it."""
    if chosen.double_quant and not chosen.quantize:
        raise ShardwrightError("--double-quant is a setting of --quantize.", "Add --quantize nf4.")
    if chosen.lora_targets and not chosen.lora_rank:
        raise ShardwrightError("--lora-targets is a setting of --lora-rank.", "Add --lora-rank 16, or another rank.")
    if not isinstance(model, nn.Module):
        return model
    if settings := _four_bit_settings(model, chosen):
        _quantize(model, settings)
    if chosen.lora_rank:
        return _with_lora(model, values.count("--lora-rank", chosen.lora_rank), chosen.lora_targets)
    return model


def _four_bit_settings(model: nn.Module, chosen: argparse.Namespace) -> dict[str, Any] | None:
    """Returns the arguments of a `BitsAndBytesConfig`: the flags', or those of a pre-quantized model's config."""
    if chosen.quantize:
        return {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": chosen.quantize,
            "bnb_4bit_compute_dtype": getattr(model, "dtype", None),
            "bnb_4bit_use_double_quant": chosen.double_quant,
        }
    stored = getattr(getattr(model, "config", None), "quantization_config", None)
    return stored if isinstance(stored, dict) and stored.get("load_in_4bit") else None


def _quantize(model: Any, settings: dict[str, Any]) -> None:
    _require("4-bit layers", "bitsandbytes", "transformers")
    from transformers import BitsAndBytesConfig, PreTrainedModel
    from transformers.integrations import replace_with_bnb_linear
    from transformers.quantizers import HfQuantizer

    config, kept = BitsAndBytesConfig.from_dict(settings), []
    if isinstance(model, PreTrainedModel):  # which keeps its output layer dense
        kept = HfQuantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules, fp32_modules(model))
    replace_with_bnb_linear(model, modules_to_not_convert=kept, quantization_config=config)
    model.is_loaded_in_4bit = True


def _with_lora(model: nn.Module, rank: int, targets: str | None) -> nn.Module:
    _require("LoRA adapters", "peft")
    from peft import LoraConfig, get_peft_model

    names = [name.strip() for name in targets.split(",")] if targets else "all-linear"
    try:
        return get_peft_model(model, LoraConfig(r=rank, target_modules=names))
    except ValueError as error:
        raise ShardwrightError(f"peft cannot add these adapters ({error})", "Check --lora-targets.") from error


def _require(what: str, *packages: str) -> None:
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise ShardwrightError(f"{what} need {missing[0]}, which is not installed.", f"pip install {' '.join(missing)}")
