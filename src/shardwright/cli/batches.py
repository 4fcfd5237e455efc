"""Makes the example that `--batch` describes, from a model's config and the names of its forward's arguments."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardwright.errors import ShardwrightError

Batch = dict[str, Any]

_PROMPT = 77  # tokens of text beside an image, as CLIP's encoder gives


def parse_batch(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"0*[1-9]\d*([x×]0*[1-9]\d*){0,2}", text.strip().lower()):
        raise ShardwrightError(
            f"--batch {text} is not valid.", "Use SAMPLESxTOKENS such as 2x4096, or for images 8 or 8x224x224."
        )
    return tuple(map(int, re.split("[x×]", text.strip().lower())))


def batches_for(model: nn.Module, sizes: tuple[int, ...]) -> list[Batch]:
    """Returns the batches that the model may take, of which the first that it runs on counts."""
    config = getattr(model, "config", None)
    if isinstance(config, Mapping):  # diffusers'
        return [_denoising(model, config, sizes)]
    if hasattr(model, "main_input_name"):
        return list(_with_labels(_inputs(model.main_input_name, config, sizes), sizes))
    raise ShardwrightError(
        f"--batch cannot tell what a {type(model).__name__} takes.",
        "Have the function return an example too, as in `return model, batch`.",
    )


def leaves_out_images(model: nn.Module, batch: Any) -> bool:
    has_tower = getattr(getattr(model, "config", None), "vision_config", None) is not None
    return has_tower and isinstance(batch, Mapping) and "pixel_values" not in batch


def _floats(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _integers(*shape: int) -> torch.Tensor:
    return torch.ones((), dtype=torch.int64, device="cpu").expand(shape)


def _area(sizes: tuple[int, ...], usual: Any) -> tuple[int, int]:
    area = sizes[1:] or ((usual,) if isinstance(usual, int) else tuple(usual or ()))
    if not area:
        raise ShardwrightError("the config names no image size.", f"Give one, as in --batch {sizes[0]}x224x224.")
    return area[0], area[-1]


def _inputs(name: Any, config: Any, sizes: tuple[int, ...]) -> list[Batch]:
    if name == "pixel_values":
        area = _area(sizes, getattr(config, "image_size", None))
        return [{name: _floats(sizes[0], getattr(config, "num_channels", 3), *area)}]
    if len(sizes) != 2:
        raise ShardwrightError("this model takes sequences.", f"Give their length, as in --batch {sizes[0]}x1024.")
    if name == "input_features" and hasattr(config, "max_source_positions"):  # speech, whose encoder halves its frames
        return [{name: _floats(sizes[0], config.num_mel_bins, 2 * config.max_source_positions)}]
    text = {name: _integers(*sizes) if name == "input_ids" else _floats(*sizes)}
    side = getattr(getattr(config, "vision_config", None), "image_size", None)
    return [text, {**text, "pixel_values": _floats(sizes[0], 3, side, side)}] if isinstance(side, int) else [text]


def _with_labels(inputs: list[Batch], sizes: tuple[int, ...]) -> Iterator[Batch]:
    for batch in inputs:
        for shape in dict.fromkeys((sizes[:1] if "pixel_values" in batch else sizes, sizes[:1])):
            yield {**batch, "labels": _integers(*shape)}
        yield batch


def _denoising(model: nn.Module, config: Mapping[str, Any], sizes: tuple[int, ...]) -> Batch:
    """The sizes are those of what the model takes, which for most is a latent image."""
    inner = model.get_base_model() if hasattr(model, "peft_config") else model  # type: ignore[operator]
    first, *names = inspect.signature(inner.forward).parameters
    count, (height, width) = sizes[0], _area(sizes, config.get("sample_size"))
    batch: Batch = {first: _floats(count, config["in_channels"], height, width), "timestep": _integers(count)}
    text_widths = [
        config.get(key) for key in ("joint_attention_dim", "caption_channels", "encoder_hid_dim", "cross_attention_dim")
    ]
    if text_width := next(filter(None, text_widths), None):
        batch["encoder_hidden_states"] = _floats(
            count, _PROMPT, text_width if isinstance(text_width, int) else text_width[0]
        )
    if config.get("pooled_projection_dim"):
        batch["pooled_projections"] = _floats(count, config["pooled_projection_dim"])
    if config.get("num_class_embeds") or (config.get("num_embeds_ada_norm") and not text_width):
        batch["class_labels"] = _integers(count)
    if config.get("addition_embed_type") == "text_time":  # six numbers on the image's size and crop, and pooled text
        pooled = config["projection_class_embeddings_input_dim"] - 6 * config["addition_time_embed_dim"]
        batch["added_cond_kwargs"] = {"text_embeds": _floats(count, pooled), "time_ids": _floats(count, 6)}
    if config.get("caption_channels"):
        batch["added_cond_kwargs"] = {"resolution": _floats(count, 2), "aspect_ratio": _floats(count, 1)}
    if "img_ids" in names:  # it takes patches of 2 × 2 as a sequence
        patches = height * width // 4
        batch[first] = _floats(count, patches, config["in_channels"])
        batch |= {"img_ids": _floats(patches, 3), "txt_ids": _floats(_PROMPT, 3)}
        batch |= {"guidance": _floats(count)} if config.get("guidance_embeds") else {}
    return {name: value for name, value in batch.items() if name == first or name in names}
