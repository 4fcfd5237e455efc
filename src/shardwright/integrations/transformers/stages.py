"""A later stage of training: the trainer's model was prepared before, and the script has changed it since."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardwright.engines.base import Engine, param_info_of
from shardwright.engines.boundary import engine_of
from shardwright.errors import ShardwrightError
from shardwright.integrations.transformers.arguments import engines_for
from shardwright.options import Options
from shardwright.paths import display_path
from shardwright.step import thaw

_RELOAD = "Call the earlier trainer's save_model(folder), and start from a model that from_pretrained(folder) gives."


def require_no_prepared_part(model: nn.Module) -> None:
    """Refuses a new model around a prepared one, such as peft's."""
    if engine_of(model):
        return
    for path, module in model.named_modules():
        if engine_of(module):
            raise ShardwrightError(
                f"{display_path(path)} was prepared earlier, and cannot become a part of a new {type(model).__name__}.",
                _RELOAD,
            )


def require_same_options(engine: Engine, options: Options, implied: Mapping[str, Any]) -> None:
    """Refuses `TrainingArguments` that ask for what only the model's first preparation could have given."""
    before = {name: getattr(engine.options, name) for name in ("precision", "offload", "compile")}
    if all(each.shards_optimizer for each in engines_for(options)):  # else nothing may have been asked for
        before |= {"engine": engine.capabilities.engine, "zero_stage": engine.capabilities.stage}
    for name, value in before.items():
        if implied.get(name) and getattr(options, name) != value:
            raise ShardwrightError(
                f"the TrainingArguments ask for {name}={getattr(options, name)!r}, but this model was prepared "
                f"earlier, with {name}={value!r}.",
                _RELOAD,
            )


def follow_unfreezing(model: nn.Module) -> None:
    """Trains the weights that were frozen when the model was prepared, and no longer are. All ranks call it."""
    infos = (param_info_of(param) for param in model.parameters() if param.requires_grad)
    unfrozen = [info for info in infos if info and not info.trains]
    for info in unfrozen:
        if reason := thaw.why_it_stays_frozen(info):
            raise ShardwrightError(
                f"{display_path(info.path)} was frozen when this model was first trained or evaluated, {reason}.",
                _RELOAD,
            )
    thaw.start_training(unfrozen)
