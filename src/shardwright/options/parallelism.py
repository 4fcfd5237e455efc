"""accelerate's `ParallelismConfig`, as an object, as a section of its YAML, or as the variables of its launcher."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.options import values
from shardwright.options.document import Entry, entries_of
from shardwright.options.reading import Reading
from shardwright.options.schema import Options

SIZES = ("dp_replicate_size", "dp_shard_size", "cp_size", "sp_size", "tp_size")
# The options that such a config decides.
MESH_OPTIONS = ("context_parallel", "tensor_parallel", "shard_size", "parallelism")
# What accelerate fills in by itself. Any other value was chosen, and is reported as idle.
_DEFAULTS = {
    "cp_backend": "torch",
    "cp_comm_strategy": "allgather",
    "sp_backend": "deepspeed",
    "sp_seq_length_is_variable": True,
    "sp_disable_in_eval": True,
}


def read_parallelism(section: Mapping[str, Entry], reading: Reading) -> None:
    sizes = dict.fromkeys(SIZES, 1)
    for key, entry in section.items():
        name = key.removeprefix("parallelism_config_")
        if not name.endswith("_size"):
            reading.idle.append(entry.name)
        elif entry.off or entry.checked(values.number) <= 1:
            continue
        elif name in sizes:
            sizes[name] = entry.checked(values.count)
        elif not name.startswith("dp_"):
            raise entry.error(
                f"shardwright does not support {entry.name}={entry.value}.",
                "Set it to 1. There are cp_size (context_parallel) and tp_size (tensor_parallel).",
            )
        if sizes["cp_size"] > 1 and sizes["sp_size"] > 1:
            raise entry.error("cp_size and sp_size both split the sequence.", "Set one of them to 1.")

    if shares_batches(reading.options.get("parallelism", {})):  # the script's config replaces the launcher's
        for name in MESH_OPTIONS:
            reading.options.pop(name, None)
    reading.options["parallelism"] = sizes
    context = sizes["cp_size"] * sizes["sp_size"]
    if shares_batches(sizes):
        reading.options |= {"context_parallel": context, "tensor_parallel": sizes["tp_size"]}
        if reading.options.get("engine") != "deepspeed":  # which `prepare` refuses, naming FSDP
            reading.options["engine"] = "fsdp"
        if _counts_all_ranks(sizes):
            reading.options["shard_size"] = sizes["dp_shard_size"] * context
    elif sizes["dp_shard_size"] > 1:
        reading.options |= {"engine": "fsdp", "shard_size": sizes["dp_shard_size"]}


def read_parallelism_object(config: Any, where: str, reading: Reading) -> None:
    """Reads a `ParallelismConfig` and its handlers."""
    settings = {name: getattr(config, name) for name in vars(config) if name.endswith(("_size", "_backend"))}
    for name, handler in vars(config).items():
        if name.endswith("_handler") and handler is not None:
            settings |= dataclasses.asdict(handler)
    chosen = {name: value for name, value in settings.items() if value != _DEFAULTS.get(name, False)}
    read_parallelism(entries_of({name: value for name, value in chosen.items() if value is not None}, where), reading)


def shares_batches(sizes: Mapping[str, int]) -> bool:
    return any(size > 1 for name, size in sizes.items() if not name.startswith("dp_"))


def is_in_force(options: Options) -> bool:
    """Whether accelerate's sizes were given, and no stronger source has asked for other ones."""
    sizes = options.parallelism
    if not sizes:
        return False
    return (sizes["cp_size"] * sizes["sp_size"], sizes["tp_size"]) == (
        options.context_parallel,
        options.tensor_parallel,
    )


def require_sizes_match(options: Options, ranks: int) -> None:
    """Refuses sizes that were written for another number of ranks, since the global batch would be another."""
    sizes = options.parallelism
    if not (is_in_force(options) and shares_batches(sizes) and _counts_all_ranks(sizes)):
        return
    total, group = math.prod(sizes.values()), options.context_parallel * options.tensor_parallel
    if total != ranks:
        product = " × ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
        other = f", or make dp_replicate_size × dp_shard_size {ranks // group}" if ranks % group == 0 else ""
        raise ShardwrightError(
            f"the parallelism config is for {total} ranks ({product}), and this job has {ranks}.",
            f"Start {total} ranks{other}.",
        )


def _counts_all_ranks(sizes: Mapping[str, int]) -> bool:
    """With `sp_size` alone, accelerate leaves the other ranks to data parallelism."""
    return sizes["sp_size"] == 1 or sizes["dp_replicate_size"] * sizes["dp_shard_size"] > 1
