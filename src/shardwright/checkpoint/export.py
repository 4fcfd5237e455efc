"""`export`, from a model or from a checkpoint: safetensors, one tensor in memory at a time."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from shardwright.checkpoint import drafts, folder, tensorfile
from shardwright.checkpoint.adapters import has_adapter, write_adapters
from shardwright.checkpoint.alone import is_whole, ranks_that_store
from shardwright.checkpoint.export_layout import ExportLayout, items_of, layout_of
from shardwright.checkpoint.fetching import Fetch, run_on_main
from shardwright.checkpoint.original_keys import model_without_values, with_original_keys
from shardwright.checkpoint.reader import open_checkpoint, well_formed
from shardwright.checkpoint.replacing import Replacement, replacing
from shardwright.checkpoint.stand_in import parameter_sources, stand_in
from shardwright.checkpoint.state import before_storing, engines_in
from shardwright.checkpoint.tensorfile import TensorType
from shardwright.engines.libraries import inherits
from shardwright.errors import ShardwrightError, listing
from shardwright.log import dtype_text, progress, warn
from shardwright.options import values
from shardwright.transforms.wrappers import unwrap

SHARD_BYTES = 5 * 10**9
_STEMS = ("model", "adapter_model", "diffusion_pytorch_model")
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")


def export(
    model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | str | None = None, original_keys: bool = False
) -> None:
    """Writes the weights as safetensors, in the layout that `from_pretrained` reads. Every rank calls it.

    Args:
        model: A model, prepared or not, a part of one, or a container of some. Of a model with peft adapters, those
            are written, as its library saves them.
        path: A folder, or one file if it ends in `.safetensors`.
        dtype: What floating-point parameters are cast to. By default they stay as they are.
        original_keys: Where transformers renames or fuses a checkpoint's tensors as it loads them, write the keys
            that `save_pretrained` would, which serving engines read. By default they are the model's own.

    Returns:
        Nothing. The files are complete on the disk by then.

    Example:
        sw.export(model, "tuned", dtype=torch.bfloat16)
    """
    control = ranks_that_store(model, f"export {path}")
    with control.propagating_errors("export()"):
        if not isinstance(model, nn.Module):
            raise ShardwrightError(f"export() takes a model first, not a {type(model).__name__}.")
        target = Path(values.path("path", path)).expanduser()
        cast = None if dtype is None else values.dtype("dtype", dtype)
        if not isinstance(original_keys, bool):
            raise ShardwrightError(f"original_keys must be True or False, not {original_keys!r}.")
    if not is_whole(model):
        before_storing(engines_in(model), "export()")
    module = unwrap(model)
    is_adapter = has_adapter(module)
    with control.propagating_errors("export()"):
        sources = parameter_sources(module) if is_adapter else items_of(module)

    def write(fetch: Fetch) -> None:
        if is_adapter:
            with _writing(target) as replacement:
                write_adapters(module, fetch, replacement, cast, target.name if _is_one_file(target) else None)
            return
        if getattr(module, "hf_quantizer", None) is not None and not _is_one_file(target):
            _write_quantized(module, fetch, target, cast)
            return
        layout = layout_of(module)
        types = {key: TensorType(tuple(value.shape), value.dtype) for key, value in sources.items()}
        if original_keys and not layout.refusal and inherits(module, "transformers", "PreTrainedModel"):
            layout, types, fetch = with_original_keys(stand_in(module, fetch), layout, types, fetch)
        _Export(layout, types, cast, target).write(fetch)

    run_on_main(control, "export()", sources, write)


def export_checkpoint(
    source: Path, target: Path, dtype: Any = None, number: int = 0, ema: bool = False, original_keys: bool = False
) -> Path:
    """Exports in one process, without the model's code. Returns the checkpoint that it used."""
    if (found := folder.find(source)) is None:
        raise folder.absent(source, "Check the path.")
    with well_formed(found):
        checkpoint = open_checkpoint(found)
        content = checkpoint.content
        for kind in ("model", "EMA") if ema else ("model",):
            if not 0 <= number < len(content[kind]):
                raise ShardwrightError(
                    f"{found} holds {len(content[kind])} of the kind {kind!r}, so no number {number}."
                )
        entry = content["model"][number]
        layout, firsts = ExportLayout(**entry["export"]), {key: keys[0] for keys in entry["keys"] for key in keys}
        names = {key: f"model {number}/{first}" for key, first in firsts.items()}
        types = {key: TensorType(checkpoint.shape(name), checkpoint.dtype(name)) for key, name in names.items()}
        averaged = set(content["EMA"][number]["keys"]) if ema else ()
        names |= {key: f"EMA {number}/{first}" for key, first in firsts.items() if first in averaged}
        if not layout.refusal and (missing := [key for key in layout.keys.values() if key not in names]):
            raise ShardwrightError(
                f"{found} was saved with trainable_only=True, and lacks {listing(missing)}.",
                "Build the model, load() the checkpoint into it, and call sw.export().",
            )

        def read(key: str) -> torch.Tensor:
            return checkpoint.full_tensor(names[key])

        fetch: Fetch = read
        if original_keys and not layout.refusal and layout.stem == "model" and "config.json" in layout.configs:
            model = model_without_values(layout.configs["config.json"])
            layout, types, fetch = with_original_keys(model, layout, types, fetch)
        _Export(layout, types, dtype, target).write(fetch)
    return found


def _write_quantized(module: nn.Module, fetch: Fetch, target: Path, dtype: torch.dtype | None) -> None:
    """Has transformers write a model that it has quantized, since only it knows what the format's files hold."""
    if dtype is not None:
        raise ShardwrightError("export() cannot cast a quantized model.", "Leave out dtype=.")
    with _writing(target) as replacement, replacement.draft_folder() as drafts_folder:
        stand_in(module, fetch, with_four_bit=True).save_pretrained(drafts_folder)


def _is_one_file(target: Path) -> bool:
    return target.suffix == ".safetensors"


@contextmanager
def _writing(target: Path) -> Iterator[Replacement]:
    """Yields the export's drafts, so that neither a failure nor a second job spoils an export."""
    parent = target.parent if _is_one_file(target) else target
    try:
        with replacing(parent, by_name=_is_one_file(target)) as replacement:
            yield replacement
    except drafts.CannotRename as error:
        raise ShardwrightError(
            f"export() cannot write to {parent}: {error}, as a mounted S3 bucket cannot.",
            "Export to a local disk, and copy the files here.",
        ) from error
    except (OSError, SafetensorError) as error:
        raise ShardwrightError(f"export() cannot write to {parent} ({error}).", "Name another.") from error


class _Export:
    """Divides an export's tensors among its files, and writes them."""

    def __init__(self, layout: ExportLayout, stored: dict[str, TensorType], dtype: Any, target: Path) -> None:
        if layout.refusal:
            raise ShardwrightError(f"this model cannot be exported: {layout.refusal}.")
        if layout.stem not in _STEMS or not set(layout.configs) <= set(_CONFIGS):
            raise ShardwrightError("the checkpoint names files that no export has.", "Do not trust it.")
        dtype, weights = None if dtype is None else values.dtype("dtype", dtype), set(layout.weights)
        self.layout, self.one_file = layout, _is_one_file(target)
        self.target, self.stem = target, target.stem if self.one_file else layout.stem
        self.shards: list[dict[str, TensorType]] = [{}]
        self.sizes: Counter[torch.dtype] = Counter()
        room = SHARD_BYTES
        for name, key in layout.keys.items():
            shape, kind = stored[key]
            entry = TensorType(shape, dtype if dtype and kind.is_floating_point and key in weights else kind)
            size = entry.nbytes
            if size > room and self.shards[-1] and not self.one_file and layout.stem != "adapter_model":
                self.shards.append({})
                room = SHARD_BYTES
            self.shards[-1][name], room = entry, room - size
            self.sizes[entry.dtype] += size

    def write(self, fetch: Fetch) -> None:
        count, stem = len(self.shards), self.stem
        files = [f"{stem}-{i + 1:05d}-of-{count:05d}.safetensors" for i in range(count)]
        files = files if count > 1 else [f"{stem}.safetensors"]
        texts = {} if self.one_file else self.texts(files)
        with _writing(self.target) as replacement, progress("exporting", sum(self.sizes.values()), True) as advance:
            for name, shard in zip(files, self.shards, strict=True):
                tensorfile.write_tensors(replacement.draft(name), shard, self.tensors(shard, fetch, advance))
            for name, text in texts.items():
                replacement.draft(name).write_text(text)
        if "config.json" in texts and (self.target / "adapter_config.json").exists():
            warn(
                f"{self.target} also holds an adapter, which from_pretrained() will put on top of the exported "
                "weights. Export a merged model to a folder of its own."
            )

    def tensors(
        self, shard: dict[str, TensorType], fetch: Fetch, advance: Callable[[int], None]
    ) -> Iterator[torch.Tensor]:
        for name in tensorfile.in_file_order(shard):
            yield fetch(self.layout.keys[name])
            advance(shard[name].nbytes)

    def texts(self, files: list[str]) -> dict[str, str]:
        configs = {name: json.loads(text) for name, text in self.layout.configs.items()}
        floating = [dtype for dtype, _ in self.sizes.most_common() if dtype.is_floating_point]
        if self.stem == "model" and "config.json" in configs and floating:
            _set_dtype(configs["config.json"], dtype_text(floating[0]))
        if len(files) > 1:
            places = {name: file for file, shard in zip(files, self.shards, strict=True) for name in shard}
            index = {"metadata": {"total_size": sum(self.sizes.values())}, "weight_map": places}
            configs[f"{self.stem}.safetensors.index.json"] = index
        return {name: json.dumps(config, indent=2, sort_keys=True) + "\n" for name, config in configs.items()}


def _set_dtype(config: dict[str, Any], name: str) -> None:
    config["dtype"] = name
    for inner in config.values():
        if isinstance(inner, dict) and "dtype" in inner:
            _set_dtype(inner, name)
