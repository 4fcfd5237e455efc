"""Builds the `optimizer` and the `scheduler` of a DeepSpeed config, which replace Trainer's own, as under DeepSpeed."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import DummyOptim, DummyScheduler

from shardwright._compat import trainer as private
from shardwright.integrations.accelerate import dummies
from shardwright.options.deepspeed import leave_to_the_script

Method = Callable[..., Any]


def create_optimizer(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
    section, arguments = trainer.accelerator.sections.get("optimizer"), trainer.args
    if section is None or trainer.optimizer is not None:
        return inner(*args, **kwargs)
    dummy = DummyOptim(
        [param for param in trainer.model.parameters() if param.requires_grad],
        lr=arguments.learning_rate,
        weight_decay=arguments.weight_decay,
        betas=(arguments.adam_beta1, arguments.adam_beta2),
        eps=arguments.adam_epsilon,
    )
    trainer.optimizer = dummies.build([dummy], {"optimizer": section}, arguments.device, ranks=1).optimizers[dummy]
    return trainer.optimizer


def create_scheduler(trainer: Any, inner: Method, /, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
    section, arguments = trainer.accelerator.sections.get("scheduler"), trainer.args
    if section is None or trainer.lr_scheduler is not None:
        return inner(num_training_steps, *args, **kwargs)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # without accelerate's wrapper
    dummy = DummyScheduler(optimizer, num_training_steps, arguments.get_warmup_steps(num_training_steps))
    [(_, trainer.lr_scheduler, _)] = dummies.build(
        [dummy], {"scheduler": section}, arguments.device, ranks=1
    ).schedulers
    private.mark_scheduler_as_built(trainer)
    return trainer.lr_scheduler


def learning_rate(trainer: Any, inner: Method) -> float:
    """DeepSpeed's schedulers know their last rate only once they have stepped, and do not store it in a checkpoint."""
    if any(kind.__module__.startswith("deepspeed.") for kind in type(trainer.lr_scheduler).__mro__):
        return float(trainer.optimizer.param_groups[0]["lr"])
    return inner()


def leave_given_ones(trainer: Any) -> None:
    """Says so if the script has passed `optimizers=`, which win over the config."""
    for key, given in (("optimizer", trainer.optimizer), ("scheduler", trainer.lr_scheduler)):
        if given is not None and key in trainer.accelerator.sections:
            leave_to_the_script(key, trainer.accelerator.sections[key])
