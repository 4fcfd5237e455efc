"""Loads a `checkpoint-N`: one of ours, or one that the stock Trainer wrote without sharding."""

import copy
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shardwright._compat.accelerate_checkpoints import good_steps_in
from shardwright.checkpoint.codec import find_class, package_of
from shardwright.checkpoint.folder import MANIFEST
from shardwright.checkpoint.load import load
from shardwright.checkpoint.records import model_tensors
from shardwright.checkpoint.stand_in import own_class
from shardwright.distributed import rng
from shardwright.distributed.batch_groups import share_streams
from shardwright.distributed.world import current_world
from shardwright.engines.libraries import inherits
from shardwright.engines.whole.suspension import shadowing
from shardwright.errors import ShardwrightError
from shardwright.integrations.transformers.saving import samples_per_step
from shardwright.loading.files import open_weights
from shardwright.options.reading import warn_once

Method = Callable[..., Any]
# What the stock Trainer writes in place of `optimizer.pt`, under DeepSpeed and FSDP.
_SHARDED = ("global_step*", "optimizer.bin", "optimizer_0", "pytorch_model_fsdp*")


def load_weights(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> None:
    """Runs the class's own loading of the model's files. A model on the meta device is prepared first."""
    with current_world().control.propagating_errors("loading a checkpoint"):
        _require_resumable(Path(args[0] if args else next(iter(kwargs.values()))))
    if any(param.is_meta for param in trainer.model.parameters()):
        trainer.accelerator.deferred_load = partial(inner, *args, **kwargs)
    else:
        inner(*args, **kwargs)


def load_model_files(trainer: Any, inner: Method, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
    target = trainer.model if model is None else model
    _load_files(target, Path(resume_from_checkpoint), partial(inner, resume_from_checkpoint, model))


def _load_files(model: Any, folder: Path, load_as_trainer: Callable[[], None]) -> None:
    """Trainer would pass over the weights that `save_pretrained` renames or splits, such as Mixtral's experts."""
    if isinstance(model, PreTrainedModel) and _has_other_keys(model, folder):
        kind: Any = own_class(model)
        stored = kind.from_pretrained(folder, config=copy.deepcopy(model.config))
        model.load_state_dict(stored.state_dict())
    elif inherits(model, "peft", "PeftModel"):  # peft would read the file onto the first device, on every rank
        with shadowing(model, load_adapter=partial(model.load_adapter, torch_device="cpu")):
            load_as_trainer()
    else:
        load_as_trainer()


def _has_other_keys(model: nn.Module, folder: Path) -> bool:
    if not any((folder / name).exists() for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
        return False
    keys = {key for keys in model_tensors(model).values() for key in keys}
    return not hasattr(model, "hf_quantizer") and not keys.issuperset(open_weights(str(folder)))


def _require_resumable(folder: Path) -> None:
    if not (folder / TRAINER_STATE_NAME).is_file():
        raise ShardwrightError(
            f"{folder} is not a finished checkpoint: it has no {TRAINER_STATE_NAME}.",
            "Name a checkpoint-N folder. If a job was killed while it wrote this one, remove it.",
        )
    is_whole = (folder / MANIFEST).exists() or (folder / OPTIMIZER_NAME).exists()
    if not is_whole and (found := [path.name for pattern in _SHARDED for path in folder.glob(pattern)]):
        raise ShardwrightError(
            f"the stock Trainer wrote {folder} under FSDP or DeepSpeed ({found[0]}), and its optimizer cannot be read.",
            "Finish that run with the stock Trainer, or start a new one from its weights, with from_pretrained().",
        )


def load_optimizer(trainer: Any, _inner: Method, checkpoint: str | None) -> None:
    if checkpoint is None:
        return
    accelerator, folder, control = trainer.accelerator, Path(checkpoint), current_world().control
    if accelerator.deferred_load:
        accelerator.deferred_load()
        accelerator.deferred_load = None
    if (folder / MANIFEST).exists():
        extras, streams = _load(folder, trainer.model, trainer.optimizer.optimizer)
        accelerator.resumed_streams = streams if extras["ranks"] == control.size else None
        _warn_if_batch_differs(trainer, extras["samples_per_step"])
    elif (folder / OPTIMIZER_NAME).exists():
        with control.propagating_errors("loading a checkpoint"):
            state = _read(folder / OPTIMIZER_NAME, package_of(trainer.optimizer.optimizer))
        trainer.optimizer.load_state_dict(state)
    else:
        warn_once(f"{folder} holds no optimizer (save_only_model), so the optimizer and the schedule start afresh.")
        return
    with control.propagating_errors("loading a checkpoint"):
        trainer.lr_scheduler.load_state_dict(_read(folder / SCHEDULER_NAME))


def _load(folder: Path, *objects: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the extras and the random streams, which Trainer restores only once it has skipped its batches."""
    device = current_world().device
    before = rng.capture(device)
    extras, streams = load(folder, *objects), rng.capture(device)
    rng.restore(before, device)
    return extras, streams


def _warn_if_batch_differs(trainer: Any, then: int) -> None:
    now = samples_per_step(trainer)
    if now != then and not trainer.args.ignore_data_skip:
        warn_once(
            f"a step took {then} samples when the checkpoint was saved, and takes {now} now. Trainer finds its place "
            "in the data by the step count, so samples are skipped or repeated. To go on exactly, keep the product of "
            "the data-parallel ranks, per_device_train_batch_size and gradient_accumulation_steps."
        )


def _read(file: Path, package: str = "") -> Any:
    """As in our own checkpoints, an optimizer's state may hold the classes of its `package`, such as a projector."""
    try:
        names = (":".join(name.rsplit(".", 1)) for name in get_unsafe_globals_in_checkpoint(file))
        with safe_globals([kind for name in names if (kind := find_class(name, package))]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, OSError, EOFError) as error:
        raise ShardwrightError(
            f"{file} cannot be read safely ({type(error).__name__}: {error}).",
            "If it holds a class that you trust, allow it with torch.serialization.add_safe_globals([...]).",
        ) from error


def load_scaler(trainer: Any, _inner: Method, checkpoint: str | None) -> None:
    """Reads the stock Trainer's file. Ours is stored with the optimizer."""
    scaler = trainer.accelerator.scaler
    if checkpoint is not None and scaler and (file := Path(checkpoint, SCALER_NAME)).exists():
        state = _read(file)
        scaler.scale, scaler.good_steps = state["scale"], good_steps_in(state)


def load_rng(trainer: Any, inner: Method, checkpoint: str | None) -> None:
    """Trainer stores the generators of only some kinds of device."""
    accelerator = trainer.accelerator
    if accelerator.resumed_streams:
        rng.restore(accelerator.resumed_streams, accelerator.device)
        accelerator.resumed_streams = None
    else:
        inner(checkpoint)
    share_streams(accelerator.mesh, "loading a checkpoint")  # another mesh may have written it


def load_best(trainer: Any, inner: Method) -> None:
    folder = Path(trainer.state.best_model_checkpoint)
    if (folder / MANIFEST).exists():
        _load(folder, trainer.model)
    else:
        _load_files(trainer.model, folder, inner)
