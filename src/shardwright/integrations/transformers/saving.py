"""`save_model`, and the `checkpoint-N` folders.

Such a folder has the model's own files, Trainer's state, and one of our checkpoints in place of `optimizer.pt`. That
also holds the trained weights, since the model's files may have them under other keys, or lack hidden ones.
"""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.trainer import SCHEDULER_NAME

from shardwright._compat import trainer as private
from shardwright._compat.patching import patched
from shardwright.checkpoint.save import save
from shardwright.checkpoint.state import state_dict
from shardwright.distributed.attendance import Errand, require_all_ranks
from shardwright.distributed.world import current_world
from shardwright.engines.full_tensors import holds_shards
from shardwright.engines.libraries import inherits
from shardwright.integrations.transformers.setup import prepare_model
from shardwright.step.unsharded import unsharded

Method = Callable[..., Any]


def save_model(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Gives a subclass's own saving code whole weights. Ranks that make the call return when the files are there."""
    accelerator, control = trainer.accelerator, current_world().control
    if accelerator.is_saving:  # through `super()` or `push_to_hub`
        return inner(*args, **kwargs)
    if any(param.is_meta for param in trainer.model.parameters()):
        prepare_model(trainer)
    with patched(accelerator, is_saving=True):
        if holds_shards(trainer.model):
            require_all_ranks(control, "save_model()", "Call it on every rank, and rank 0 writes.")
            is_overridden = not trainer.shardwright_overrides.isdisjoint(("save_model", private.WRITE_MODEL))
            with unsharded(trainer.model, "cpu") if is_overridden else nullcontext():
                try:
                    result = inner(*args, **kwargs)
                except Exception as error:
                    result = error
        elif accelerator.is_checkpointing:
            with control.propagating_errors("save_model()"):
                return inner(*args, **kwargs)
        elif control.size == 1 or trainer.args.push_to_hub:  # an upload may take longer than ranks wait
            return inner(*args, **kwargs)
        else:
            return _on_any_ranks(lambda: inner(*args, **kwargs))
    control.barrier("save_model()", failure=result if isinstance(result, Exception) else None)
    return result


def _on_any_ranks(work: Callable[[], Any]) -> Any:
    """Whole weights may be saved by the main rank alone, so the others wait for it and it does not wait for them."""
    control, results = current_world().control, []
    errand = Errand(control)
    if control.rank == 0:
        errand.run(lambda: results.append(work()))
    else:
        results.append(work())
        errand.result("save_model()")
    return results[0]


def save_shards(trainer: Any, inner: Method, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
    """Trainer's `save_model`, for sharded weights. The main rank writes, and the others send their shards."""
    model = trainer.model
    if not holds_shards(model):
        return inner(output_dir, *args, **kwargs)
    folder = trainer.args.output_dir if output_dir is None else output_dir
    write = getattr(trainer, private.WRITE_MODEL)
    if not (isinstance(model, PreTrainedModel) or inherits(model, "peft", "PeftModel")):
        weights = state_dict(model)  # which is what Trainer stores of any other model
        if trainer.args.should_save:
            write(folder, state_dict=weights)
    elif trainer.args.should_save:
        write(folder)
    else:
        model.save_pretrained(folder, is_main_process=False)
    if trainer.args.push_to_hub and not private.is_internal_call(args, kwargs):
        trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)


def save_checkpoint(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> None:
    """No rank goes on before the folder is complete and the old ones are gone."""
    control = current_world().control
    with patched(trainer.accelerator, is_checkpointing=True), control.propagating_errors("saving a checkpoint"):
        inner(*args, **kwargs)


def save_optimizer(trainer: Any, _inner: Method, output_dir: str) -> None:
    extras = {"samples_per_step": samples_per_step(trainer), "ranks": trainer.args.world_size}
    save(output_dir, trainer.model, trainer.optimizer.optimizer, extras=extras, trainable_only=True)
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))


def samples_per_step(trainer: Any) -> int:
    samples = trainer.get_total_train_batch_size(trainer.args)
    return samples // trainer.accelerator.num_processes if trainer.accelerator.split_batches else samples
