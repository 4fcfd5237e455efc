"""Exports a model's adapters. Its library's own saving runs on a stand-in, so peft decides what the files hold."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from shardwright._compat.pretrained import has_added_adapter
from shardwright.checkpoint.fetching import Fetch
from shardwright.checkpoint.replacing import Replacement
from shardwright.checkpoint.stand_in import Deferred, stand_in
from shardwright.engines.libraries import inherits
from shardwright.errors import ShardwrightError

_WEIGHTS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PREFIX = "base_model.model."  # of the keys in an adapter's file, whichever library has added the adapter


def has_adapter(module: nn.Module) -> bool:
    return inherits(module, "peft", "PeftModel") or has_added_adapter(module)


def write_adapters(
    module: nn.Module, fetch: Fetch, replacement: Replacement, dtype: torch.dtype | None, one_file: str | None
) -> None:
    """Writes the drafts of an export. With `one_file`, that name gets the active adapter's weights and no more."""
    model = stand_in(module, fetch)
    with replacement.draft_folder() as stage:
        main_file, prefix = _save(model, stage)
        # What is still deferred was not read by the library. Of that, whatever trains would be lost.
        state = model.state_dict(keep_vars=True)
        unsaved = {key: value for key, value in state.items() if isinstance(value, Deferred) and value.requires_grad}
        buffers = _buffer_keys(model, prefix)
        for file in list(stage.rglob("*.safetensors")):
            more = {prefix + key: value.clone() for key, value in unsaved.items()} if file == main_file else {}
            if more or dtype:
                _rewrite(file, more, dtype, buffers)
        if (replacement.folder / "README.md").exists():
            (stage / "README.md").unlink(missing_ok=True)
        if one_file:
            main_file.rename(replacement.draft(one_file))
            shutil.rmtree(stage)


def _save(model: Any, folder: Path) -> tuple[Path, str]:
    """Returns the active adapter's file, and what its keys have before those of the model."""
    if inherits(model, "peft", "PeftModel"):
        model.save_pretrained(str(folder))
        _put_on_top(model.active_adapter, folder)
        return folder / _WEIGHTS, ""
    if inherits(model, "transformers", "PreTrainedModel"):
        _only(model.active_adapters())
        model.save_pretrained(str(folder), max_shard_size=2**62)  # peft reads one file
        return folder / _WEIGHTS, _PREFIX
    active = next(layer.active_adapters for layer in model.modules() if inherits(layer, "peft", "BaseTunerLayer"))
    model.save_lora_adapter(str(folder), _only(active))
    return next(folder.glob("*.safetensors")), ""


def _only(active: list[str]) -> str:
    if len(active) != 1:
        raise ShardwrightError(
            f"this model's library saves one adapter at a time, and {len(active)} are active.",
            "Call model.set_adapter(name) before each export.",
        )
    return active[0]


def _put_on_top(active: str, folder: Path) -> None:
    """peft gives the folder itself to the adapter called "default". An export opens with the active one."""
    if active == "default":
        return
    for name in (_WEIGHTS, _CONFIG):
        if (folder / name).exists():
            (folder / "default").mkdir(exist_ok=True)
            (folder / name).rename(folder / "default" / name)
        shutil.copyfile(folder / active / name, folder / name)


def _buffer_keys(model: Any, prefix: str) -> set[str]:
    """Returns the keys that the model's buffers have in an adapter's file, where they lack the adapter's name."""
    keys = [prefix + key for key, _ in model.named_buffers(remove_duplicate=False)]
    names: Iterable[str] = model.peft_config
    return {key.replace(f".modules_to_save.{name}", "").replace(f".{name}", "") for key in keys for name in names}


def _rewrite(file: Path, more: dict[str, torch.Tensor], dtype: torch.dtype | None, buffers: set[str]) -> None:
    with safe_open(file, "pt") as opened:
        metadata, tensors = opened.metadata(), {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
    tensors |= more
    if dtype:
        tensors |= {key: t.to(dtype) for key, t in tensors.items() if t.is_floating_point() and key not in buffers}
    save_file(tensors, file, metadata)
