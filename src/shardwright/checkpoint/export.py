"""`export`, from a model or from a checkpoint: safetensors, one tensor in memory at a time."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright.checkpoint import drafts, folder, tensorfile
from shardwright.checkpoint.alone import is_whole, ranks_that_store
from shardwright.checkpoint.export_layout import ExportLayout, items_of, layout_of
from shardwright.checkpoint.reader import open_checkpoint, well_formed
from shardwright.checkpoint.state import before_storing, engines_in
from shardwright.checkpoint.tensorfile import TensorType
from shardwright.engines.full_tensors import gather_to_main
from shardwright.errors import ShardwrightError, listing
from shardwright.log import dtype_text, progress
from shardwright.nested import local_tensor
from shardwright.options import values
from shardwright.planning.tensor_info import TensorInfo

SHARD_BYTES = 5 * 10**9
_STEMS = ("model", "adapter_model", "diffusion_pytorch_model")
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")


def export(model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | str | None = None) -> None:
    """Writes the weights as safetensors, in the layout that `from_pretrained` reads. Every rank calls it.

    Args:
        model: A model, prepared or not, or one of its submodules. Of a peft model, the active adapter is written.
        path: A folder, or one file if it ends in `.safetensors`.
        dtype: What floating-point parameters are cast to. By default they stay as they are.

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
    if not is_whole(model):
        before_storing(engines_in(model), "export()")
    layout, items = layout_of(model), items_of(model)
    with control.propagating_errors("export()"):
        types = {key: TensorType(tuple(value.shape), value.dtype) for key, value in items.items()}
        plan = _Export(layout, types, dtype, target)

    def full_tensor(key: str) -> Any:
        item = items[key]
        if isinstance(item, TensorInfo) and not is_whole(model):
            return gather_to_main(item)
        return local_tensor(item.tensor if isinstance(item, TensorInfo) else item)

    tensors = map(full_tensor, plan.order())
    with control.propagating_errors("export()"):
        try:
            if control.rank == 0:
                plan.write(tensors)
        finally:
            for _ in tensors:  # the other ranks send their shards, also if the disk has failed
                pass


def export_checkpoint(source: Path, target: Path, dtype: Any = None, number: int = 0, ema: bool = False) -> Path:
    """Exports in one process, with neither the model's code nor its library. Returns the checkpoint that it used."""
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
        plan = _Export(layout, types, dtype, target)
        plan.write(checkpoint.full_tensor(names[key]) for key in plan.order())
    return found


class _Export:
    """Divides an export's tensors among its files, and writes them."""

    def __init__(self, layout: ExportLayout, stored: dict[str, TensorType], dtype: Any, target: Path) -> None:
        if layout.refusal:
            raise ShardwrightError(f"this model cannot be exported: {layout.refusal}.")
        if layout.stem not in _STEMS or not set(layout.configs) <= set(_CONFIGS):
            raise ShardwrightError("the checkpoint names files that no export has.", "Do not trust it.")
        dtype, weights = None if dtype is None else values.dtype("dtype", dtype), set(layout.weights)
        self.layout, self.one_file = layout, target.suffix == ".safetensors"
        self.folder, self.stem = (target.parent, target.stem) if self.one_file else (target, layout.stem)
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

    def order(self) -> list[str]:
        return [self.layout.keys[name] for shard in self.shards for name in tensorfile.in_file_order(shard)]

    def write(self, tensors: Iterator[torch.Tensor]) -> None:
        """Writes drafts of its own first, so that neither a failure nor a second job spoils an export."""
        count, stem, owner = len(self.shards), self.stem, drafts.new_owner()
        files = [f"{stem}-{i + 1:05d}-of-{count:05d}.safetensors" for i in range(count)]
        files = files if count > 1 else [f"{stem}.safetensors"]
        texts = {} if self.one_file else self.texts(files)
        mine = {name: self.folder / drafts.name_for(name, owner) for name in (*files, *texts)}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            drafts.remove_abandoned(self.folder, now=drafts.create(mine[files[0]]))
            with progress("exporting", sum(self.sizes.values()), True) as advance:
                for name, shard in zip(files, self.shards, strict=True):
                    tensorfile.write_tensors(mine[name], shard, _next_file(tensors, shard, advance))
            for name, text in texts.items():
                mine[name].write_text(text)
            with drafts.turn(self.folder, owner):
                self.replace_earlier(mine)
            folder.sync(self.folder)
        except drafts.CannotRename as error:
            raise ShardwrightError(
                f"export() cannot write to {self.folder}: {error}, as a mounted S3 bucket cannot.",
                "Export to a local disk, and copy the files here.",
            ) from error
        except OSError as error:
            raise ShardwrightError(f"export() cannot write to {self.folder} ({error}).", "Name another.") from error
        finally:
            for draft in mine.values():
                with suppress(OSError):  # which would hide why the export failed
                    draft.unlink()

    def replace_earlier(self, mine: dict[str, Path]) -> None:
        if not all(draft.exists() for draft in mine.values()):
            raise FileNotFoundError("another job took this export for dead, and cleared it")
        for name, draft in mine.items():
            with drafts.renaming():
                draft.replace(self.folder / name)
        if self.one_file:
            return
        # An earlier export in another number of shards would be read in place of this one.
        earlier = re.compile(rf"{re.escape(self.stem)}(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?")
        for file in list(self.folder.iterdir()):
            if earlier.fullmatch(file.name) and file.name not in mine:
                file.unlink()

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


def _next_file(tensors: Iterator[torch.Tensor], shard: dict[str, Any], advance: Callable[[int], None]) -> Iterator[Any]:
    for name in tensorfile.in_file_order(shard):
        yield next(tensors)
        advance(shard[name].nbytes)


def _set_dtype(config: dict[str, Any], name: str) -> None:
    config["dtype"] = name
    for inner in config.values():
        if isinstance(inner, dict) and "dtype" in inner:
            _set_dtype(inner, name)
