"""Merges the sources of options: arguments, then `SHARDWRIGHT_<NAME>` variables, the config file and the launcher."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.options.schema import BUILDS_SECTIONS, CLIPS_BY_DEFAULT, NAMES, Options, checked

PREFIX = "SHARDWRIGHT_"
_OF_AN_ENGINE = ("zero_stage", "offload", "reshard", "shard_size", "comm_hook", "blocks", "tuning")
_was_resolved = False


def was_resolved() -> bool:
    """Whether anything in this process has asked for its options."""
    return _was_resolved


def resolve(arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Options:
    """Returns the options of one call. `defaults` stand in for what `accelerate launch` put in the environment."""
    global _was_resolved
    _was_resolved = True
    said = {**_from_variables(), **{name: checked(name, value) for name, value in arguments.items()}}
    layers: list[Mapping[str, Any]] = [defaults or {}]
    if not defaults and any(name.startswith("ACCELERATE_") for name in os.environ):
        from shardwright.options.accelerate import from_environment

        layers = [from_environment(os.environ)]
    if said.get("config"):
        from shardwright.options.config import read_config

        reading = read_config(said["config"])
        reading.report(said["config"])
        layers.append(reading.options)
    merged: dict[str, Any] = {}
    for layer in (*layers, said):
        if layer.get("engine", merged.get("engine")) != merged.get("engine") and "engine" in merged:
            # What a weaker source said about its own engine does not bind another one.
            merged = {name: value for name, value in merged.items() if name not in _OF_AN_ENGINE}
        if _overrides_sizes(layer, merged):  # the shard size that went with accelerate's sizes may not fit these
            merged.pop("shard_size", None)
        merged |= layer
    if merged.pop(CLIPS_BY_DEFAULT, False) and "max_grad_norm" not in merged:
        _warn_unclipped(said.get("config"))
    tuning, sections = merged.pop("tuning", {}), merged.pop("sections", {})
    parallelism = merged.pop("parallelism", {})
    if not merged.pop(BUILDS_SECTIONS, False) and sections:
        from shardwright.options.deepspeed import leave_to_the_script

        for key, entry in sections.items():
            leave_to_the_script(key, entry)
    options = Options(**merged)
    object.__setattr__(options, "tuning", tuning)
    object.__setattr__(options, "sections", sections)
    object.__setattr__(options, "parallelism", parallelism)
    return options


def _overrides_sizes(layer: Mapping[str, Any], merged: Mapping[str, Any]) -> bool:
    sizes = [name for name in ("context_parallel", "tensor_parallel") if name in layer and name in merged]
    return "parallelism" in merged and any(layer[name] != merged[name] for name in sizes)


def _warn_unclipped(config: object) -> None:
    from shardwright.options.reading import warn_once

    warn_once(
        f"{config or 'the DeepSpeed configuration'} gives no number for gradient_clipping. DeepSpeed would then clip "
        "gradients to a norm of 1.0, and shardwright clips nothing unless the script does. Set gradient_clipping to "
        "1.0 for DeepSpeed's results, or to 0 for no clipping."
    )


def _from_variables() -> dict[str, Any]:
    found = {}
    for variable in [name for name in os.environ if name.startswith(PREFIX)]:
        name, text = variable.removeprefix(PREFIX).lower(), os.environ[variable]
        # A variable that is nothing like an option is the user's own; one that is nearly an option is a typo.
        if text.strip() and difflib.get_close_matches(name, NAMES, cutoff=0.8):
            try:
                found[name] = checked(name, text)
            except ShardwrightError as error:
                raise ShardwrightError(f"{variable}: {error}") from None
    return found
