"""transformers' `Trainer` on our pipeline. Trainer sees plain data parallelism, and the engine stays behind it.

| module | job |
|---|---|
| `subclass` | builds the class, and lists the methods that it wraps |
| `arguments` | `TrainingArguments` as our options |
| `accelerator` | prepares the models and the optimizer |
| `sections` | a DeepSpeed config's optimizer and scheduler |
| `models` | undoes what `from_pretrained` did for another engine or device |
| `setup` | the constructor, and where the model waits until it is prepared |
| `stages` | a model that an earlier trainer has prepared |
| `sharing` | ranks that share a batch count as one |
| `losses` | a loss keeps the scale that it has in one process |
| `evaluation` | each sample counts once |
| `references` | what TRL does with a reference model outside its loss |
| `embedders` | sentence-transformers' losses and evaluators |
| `saving`, `resuming` | `save_model` and `checkpoint-N` |
| `trained` | `state_dict()` after training |
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import transformers
from transformers import Trainer

from shardwright._compat import trainer as private
from shardwright.errors import ShardwrightError
from shardwright.integrations.tp_plan import leave_splitting_to_prepare
from shardwright.integrations.transformers import arguments
from shardwright.integrations.transformers.models import load_models_whole
from shardwright.integrations.transformers.subclass import Sharded, subclass
from shardwright.options import resolve
from shardwright.options.accelerate import from_environment
from shardwright.options.schema import BUILDS_SECTIONS, checked
from shardwright.pipeline import expect_engine

T = TypeVar("T")


def trainer(cls: type[T], example: Any = None, **options: Any) -> type[T]:
    """Returns a subclass of a Trainer that runs on any engine. docs/trainer.md has the details.

    Args:
        cls: `transformers.Trainer`, or a class built on it, such as TRL's `SFTTrainer` or your own.
        example: One micro-batch as the collator gives it, with which the model is prepared as by `prepare`.
        **options: The fields of `Options`, such as `engine`. They override what `TrainingArguments` imply.

    Returns:
        A class that takes the same arguments, and can be subclassed further.

    Example:
        trainer = sw.trainer(Trainer, engine="fsdp")(model, TrainingArguments("run"), train_dataset=dataset)
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        given = f"the class {cls.__name__}" if isinstance(cls, type) else f"a {type(cls).__name__} object"
        raise ShardwrightError(
            f"trainer() takes transformers.Trainer or a class built on it, and was given {given}.",
            "Pass the class, and call the result: sw.trainer(Trainer)(model, args).",
        )
    for name, value in options.items():
        checked(name, value)
    _require_known_transformers()
    expect_engine()
    load_models_whole()
    leave_splitting_to_prepare(partial(_tensor_parallel, options))
    made: Any = subclass(cls, options)
    if example is not None:
        made.shardwright_example = example
    return made


def drop_in() -> None:
    """From now on, constructing `Trainer` or any class built on it gives an instance of `trainer(cls)`."""
    _require_known_transformers()
    expect_engine()
    ours: dict[type, type] = {}

    def construct(cls: type, *_args: Any, **_kwargs: Any) -> Any:
        if not issubclass(cls, Sharded) and cls not in ours:
            ours[cls] = subclass(cls, {})
        return object.__new__(ours.get(cls, cls))

    setattr(Trainer, "__new__", staticmethod(construct))  # noqa: B010
    private.choose_devices_with(arguments.join_job)
    load_models_whole()
    leave_splitting_to_prepare(partial(_tensor_parallel, {}))


def _tensor_parallel(settings: Mapping[str, Any]) -> int:
    return resolve(settings, from_environment(os.environ) | {BUILDS_SECTIONS: True}).tensor_parallel


def _require_known_transformers() -> None:
    try:
        private.check()
    except AssertionError as error:
        raise ShardwrightError(
            f"shardwright cannot run the Trainer of transformers {transformers.__version__}: {error}.",
            "Upgrade shardwright, or: pip install 'transformers>=5.17,<5.28'",
        ) from error
