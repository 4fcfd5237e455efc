"""Builds the class that `trainer` returns.

Its order of bases is: the new class, the user's class and its bases, `Sharded`, `Trainer`. So `Sharded` replaces
Trainer's own methods, and the user's overrides reach it through `super()`. A few wrappers must also enclose those
overrides, and are put on every class that derives from `Sharded`.

Each wrapper is a function of the trainer, the bound method that it wraps, and that method's arguments.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer

from shardwright._compat import trainer as private
from shardwright._compat.trl import PRECOMPUTE_REFERENCE
from shardwright.integrations.transformers import (
    embedders,
    evaluation,
    losses,
    predictions,
    references,
    resuming,
    saving,
    sections,
    setup,
    sharing,
    trained,
)

Wrapper = Callable[..., Any]

_AROUND_TRAINER: dict[str, Wrapper] = {
    "__init__": setup.construct,
    "create_accelerator_and_postprocess": setup.create_accelerator,
    private.MOVE_MODEL: setup.move_model,
    private.HAS_MIXED_GRADS: lambda *_: False,  # our accelerator finds the norm wherever the gradients are
    "add_callback": references.add_callback,
    "store_flos": sharing.store_flos,
    "train": trained.train,
    "compute_loss": losses.compute_loss,
    "evaluation_loop": evaluation.evaluation_loop,
    private.COUNT_ITEMS: evaluation.count_items,
    private.LEARNING_RATE: sections.learning_rate,
    "save_model": saving.save_shards,
    private.SAVE_CHECKPOINT: saving.save_checkpoint,
    private.SAVE_OPTIMIZER: saving.save_optimizer,
    private.SAVE_SCALER: lambda *_: None,  # the scale is stored with the optimizer
    private.LOAD_WEIGHTS: resuming.load_model_files,
    private.LOAD_OPTIMIZER: resuming.load_optimizer,
    private.LOAD_SCALER: resuming.load_scaler,
    private.LOAD_RNG: resuming.load_rng,
    private.LOAD_BEST: resuming.load_best,
}
_AROUND_OVERRIDES: dict[str, Wrapper] = {
    "__init__": setup.join_before_constructing,
    "create_accelerator_and_postprocess": setup.require_our_accelerator,
    **dict.fromkeys(("train", "evaluate", "predict"), setup.with_own_state),
    **dict.fromkeys(("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"), sharing.among_groups),
    **dict.fromkeys(("get_total_train_batch_size", "training_step", "compute_loss"), sharing.among_groups),
    "prepare_loss": embedders.prepare_loss,
    "override_model_in_loss": embedders.override_model_in_loss,
    "evaluation_loop": embedders.evaluation_loop,
    "prediction_step": predictions.prediction_step,
    "create_optimizer": sections.create_optimizer,
    "create_scheduler": sections.create_scheduler,
    PRECOMPUTE_REFERENCE: references.precompute,
    "save_model": saving.save_model,
    private.LOAD_WEIGHTS: resuming.load_weights,
}


class Sharded(Trainer):
    """The base of every Trainer that runs on our pipeline."""

    shardwright_options: Mapping[str, Any] = {}
    shardwright_example: Any = None
    shardwright_overrides: frozenset[str] = frozenset()  # the methods in which the user's classes differ from Trainer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        theirs = [base for base in cls.__mro__[1:] if not issubclass(base, Sharded) and base not in Trainer.__mro__]
        cls.shardwright_overrides = cls.shardwright_overrides.union(*(vars(base) for base in (cls, *theirs)))
        _wrap(cls, _AROUND_OVERRIDES)


def subclass(cls: type, options: Mapping[str, Any]) -> type:
    bases: tuple[type, ...] = (cls, Sharded)
    if cls is Trainer:
        bases = (Sharded,)
    elif issubclass(cls, Sharded):
        bases, options = (cls,), {**cls.shardwright_options, **options}
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    make: Any = type(cls)
    return make(cls.__name__, bases, {**names, "shardwright_options": options})


def _wrap(cls: type, wrappers: Mapping[str, Wrapper]) -> None:
    for name, wrapper in wrappers.items():
        if hasattr(cls, name):
            setattr(cls, name, _wrapped(cls, name, wrapper))


def _wrapped(cls: Any, name: str, wrapper: Wrapper) -> Callable[..., Any]:
    own = vars(cls).get(name)

    @functools.wraps(getattr(cls, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = own.__get__(self) if own else getattr(super(cls, self), name)
        return wrapper(self, inner, *args, **kwargs)

    return method


_wrap(Sharded, _AROUND_TRAINER)
