"""Wraps a Trainer's constructor, and the calls that need its accelerator or a prepared model."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from shardwright._compat.patching import patched
from shardwright.distributed.world import world_size
from shardwright.engines.boundary import engine_of
from shardwright.errors import ShardwrightError
from shardwright.integrations.accelerate.sharing import require_same_layout
from shardwright.integrations.tp_plan import require_not_split
from shardwright.integrations.transformers import arguments, sections, sharing
from shardwright.integrations.transformers.accelerator import TrainerAccelerator
from shardwright.integrations.transformers.models import make_plain
from shardwright.planning.example import Example
from shardwright.transforms.wrappers import unwrap

Method = Callable[..., Any]
_SIGNATURE = inspect.signature(Trainer.__init__)


def join_before_constructing(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> None:
    """A subclass's constructor asks for the ranks, and loads models, before it calls Trainer's."""
    for given in (*args, *kwargs.values()):
        if isinstance(given, TrainingArguments):
            arguments.adopt(given, trainer.shardwright_options)
    inner(*args, **kwargs)


def construct(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> None:
    given = dict(list(_SIGNATURE.bind(trainer, *args, **kwargs).arguments.items())[1:])
    if given.get("args") is None:
        given["args"] = TrainingArguments("tmp_trainer")
    arguments.adopt(given["args"], trainer.shardwright_options)
    model = given.get("model")
    if isinstance(model, nn.Module):
        require_not_split(model)
    if isinstance(model, nn.Module) and (engine_of(model) or isinstance(model, nn.DataParallel)):
        given["model"] = unwrap(model)  # Trainer reads the class and the signature of what it is given
    # Trainer refuses `fsdp` in one process. What it stands for is in `fsdp_plugin_args` too.
    with patched(given["args"], fsdp=given["args"].fsdp if world_size() > 1 else None):
        inner(**given)
    require_same_layout(trainer.model, trainer.accelerator.mesh)
    sections.leave_given_ones(trainer)
    trainer.accelerator.policy = unwrap(trainer.model)


def create_accelerator(trainer: Any, inner: Method) -> None:
    """Lets Trainer work out its accelerator's arguments, and builds ours from those that concern data."""
    settings = trainer.shardwright_options
    options, defaults = arguments.translate(trainer.args, settings)
    sharing.require_offline(trainer, trainer.args, options)

    def build(*, dataloader_config: Any, gradient_accumulation_plugin: Any, kwargs_handlers: Any, **_: Any) -> Any:
        if arguments.finds_unused(trainer.args, options, kwargs_handlers[0].find_unused_parameters):
            defaults["find_unused"] = True
        return TrainerAccelerator(
            options,
            settings,
            defaults,
            dataloader_config=dataloader_config,
            gradient_accumulation_plugin=gradient_accumulation_plugin,
        )

    with patched(sys.modules[Trainer.__module__], Accelerator=build), patched(trainer.args, fsdp_plugin_args=None):
        inner()
    if trainer.shardwright_example is not None:
        trainer.accelerator.example = _example_of(trainer)


def _example_of(trainer: Any) -> Example:
    own = sorted(trainer.shardwright_overrides & {"compute_loss", "training_step"})
    untraced = f"{type(trainer).__name__} has its own {own[0]}, and only the model's forward is traced" if own else ""
    spelled = "per_device_train_batch_size={size} (gradient_accumulation_steps={accumulate})"
    return Example(trainer.shardwright_example, trainer.args.gradient_accumulation_steps, untraced, spelled)


def require_our_accelerator(trainer: Any, inner: Method) -> None:
    inner()
    if not isinstance(trainer.accelerator, TrainerAccelerator):
        raise ShardwrightError(
            f"{type(trainer).__name__}.create_accelerator_and_postprocess() builds an accelerator of its own, which "
            "would leave shardwright out.",
            "Remove the override, or call super().create_accelerator_and_postprocess() in it.",
        )


def move_model(trainer: Any, inner: Method, model: nn.Module, device: torch.device) -> None:
    """Leaves a model that may be sharded where it is, since it need not fit on one device."""
    make_plain(model, device)
    is_empty = any(param.is_meta for param in model.parameters())
    if not (trainer.accelerator.may_shard_weights or is_empty or engine_of(model)):
        inner(model, device)


def with_own_state(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Building other `TrainingArguments` or another trainer has reset what all accelerators share."""
    trainer.accelerator.restore_state()
    return inner(*args, **kwargs)


def prepare_model(trainer: Any) -> None:
    """Prepares the trainer's model, unless that is done. Its optimizer can follow later."""
    trainer.accelerator.policy = unwrap(trainer.model)
    if not engine_of(trainer.model):
        trainer.accelerator.prepare(trainer.model)
