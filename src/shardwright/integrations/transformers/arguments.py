"""Translates `TrainingArguments` into our options, and makes them tell the truth about this job."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from shardwright._compat import trainer as private
from shardwright.distributed.world import current_world, world_size
from shardwright.engines import ENGINES, SINGLE
from shardwright.errors import ShardwrightError
from shardwright.integrations.accelerate.settings import with_default_engine
from shardwright.integrations.accelerate.state import plain_start
from shardwright.options import Options
from shardwright.options.accelerate import from_environment, read_accelerate, read_fsdp
from shardwright.options.deepspeed import read_deepspeed
from shardwright.options.document import entries_of
from shardwright.options.parallelism import MESH_OPTIONS, read_parallelism_object
from shardwright.options.reading import Reading
from shardwright.options.schema import BUILDS_SECTIONS, STEP_OPTIONS
from shardwright.pipeline import start
from shardwright.planning.capabilities import Capabilities

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
_STEP_ARGUMENTS = {"accumulate": "gradient_accumulation_steps", "max_grad_norm": "max_grad_norm"}
# Trainer accumulates and clips by itself.
LEFT_TO_TRAINER = {"accumulate": 1, "max_grad_norm": None}
# transformers' names for keys of accelerate's `fsdp_config`.
_FSDP_KEYS = {"cpu_offload": "offload_params"}
_FSDP_IDLE = ("limit_all_gathers", "xla_fsdp_settings", "xla_fsdp_grad_ckpt", "xla_fsdp_v2")


def join_job(arguments: TrainingArguments, settings: Mapping[str, Any] | None = None) -> torch.device:
    """Joins the job, and has accelerate's state and the arguments show its ranks and device."""
    _, world = start({**(settings or {}), **LEFT_TO_TRAINER}, from_environment(os.environ) | _job_options(arguments))
    if not private.accelerate_sees(world.size, world.device):  # else an `Accelerator` of the script's may need it
        with plain_start(world):
            pass
    private.set_device(arguments, world.device)
    return world.device


def _job_options(arguments: TrainingArguments) -> dict[str, Any]:
    options: dict[str, Any] = {BUILDS_SECTIONS: True}
    if arguments.use_cpu:
        options["device"] = "cpu"
    if arguments.ddp_timeout != _DEFAULTS["ddp_timeout"]:
        options["timeout"] = arguments.ddp_timeout
    return options


def adopt(arguments: TrainingArguments, settings: Mapping[str, Any]) -> None:
    """Corrects arguments that were built before the job was joined. accelerate knows only some kinds of device."""
    join_job(arguments, settings)
    _fit_generation_batch(arguments)


def _fit_generation_batch(arguments: Any) -> None:
    """TRL's online trainers multiply by the number of ranks when their arguments are built."""
    size, steps = (getattr(arguments, name, None) for name in ("generation_batch_size", "steps_per_generation"))
    if size is None or steps is None:
        return
    wanted = arguments.per_device_train_batch_size * world_size() * steps
    if size != wanted and steps != arguments.gradient_accumulation_steps:
        raise ShardwrightError(
            f"generation_batch_size={size} and steps_per_generation={steps} were worked out for one process, since "
            f"accelerate did not see this job's {world_size()} ranks.",
            "On CPU ranks pass use_cpu=True. Or start the script with `shardwright launch --drop-in`.",
        )
    arguments.generation_batch_size = wanted


def translate(arguments: TrainingArguments, settings: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Returns the options, and the defaults among them that the arguments imply."""
    _refuse_unsupported(arguments)
    launcher = {name: value for name, value in from_environment(os.environ).items() if name not in STEP_OPTIONS}
    reading = Reading(options=dict(launcher))
    has_fsdp = bool(arguments.fsdp or arguments.fsdp_plugin_args)
    if has_fsdp and arguments.deepspeed:
        raise ShardwrightError("the TrainingArguments have both fsdp and deepspeed.", "Remove one.")
    if has_fsdp or arguments.deepspeed:
        kept = ("precision", "device", "compile", *(MESH_OPTIONS if "context_parallel" in launcher else ()))
        reading.options = {name: launcher[name] for name in kept if name in launcher}
    _take_step_options(arguments, settings)
    if has_fsdp:
        _read_fsdp(arguments, reading)
    if arguments.deepspeed:
        _read_deepspeed(arguments, reading)
    _read_others(arguments, reading)
    reading.report("the TrainingArguments")

    settings = {**settings, **LEFT_TO_TRAINER}
    defaults = {"engine": "auto"} | with_default_engine(settings, reading.options | _job_options(arguments))
    options, _ = start(settings, defaults)
    _refuse_full_eval(arguments, options)
    return options, defaults


def finds_unused(arguments: TrainingArguments, options: Options, trainers_choice: bool) -> bool:
    """Whether `find_unused` is on by default. Where the argument is not given, Trainer's choice holds for DDP alone."""
    engines = engines_for(options)
    only_replicates = not any(each.shards_optimizer or each.one_process for each in engines)
    is_wanted = arguments.ddp_find_unused_parameters or (trainers_choice and only_replicates)
    return is_wanted and all("find_unused" in each.supported_options for each in engines)


def engines_for(options: Options) -> list[Capabilities]:
    """Returns the capabilities of the engines that the options leave open."""
    found = [each for each in ENGINES if options.engine in ("auto", each.engine)]
    if options.engine == "auto" and options.context_parallel * options.tensor_parallel > 1:
        return [each for each in found if "context_parallel" in each.supported_options]
    if options.engine == "auto" and options.reshard != "auto":
        return [each for each in found if "reshard" in each.supported_options]
    if options.engine == "auto" and world_size() == 1 and not (options.offload or options.zero_stage):
        return [SINGLE]
    if options.zero_stage:
        return [each for each in found if each.stage == options.zero_stage]
    return found if options.engine == "auto" else found[:1]


def may_shard_weights(options: Options) -> bool:
    return any(each.shards_params for each in engines_for(options))


def _take_step_options(arguments: TrainingArguments, settings: Mapping[str, Any]) -> None:
    """Hands `accumulate` and `max_grad_norm` to Trainer, where an option or the launcher has set them."""
    options, _ = start(settings, _job_options(arguments) | LEFT_TO_TRAINER)
    for option, name in _STEP_ARGUMENTS.items():
        wanted, present = getattr(options, option), getattr(arguments, name)
        if wanted == LEFT_TO_TRAINER[option]:
            continue
        if present not in (wanted, _DEFAULTS[name]):
            raise ShardwrightError(
                f"{option}={wanted} contradicts {name}={present} in the TrainingArguments.", "Remove one of them."
            )
        setattr(arguments, name, wanted)


def _read_fsdp(arguments: TrainingArguments, reading: Reading) -> None:
    config: dict[str, Any] = dict(arguments.fsdp_config)
    if config.pop("xla", False):
        raise ShardwrightError("shardwright does not support fsdp_config's xla.", "Remove it.")
    reading.idle += [name for name in _FSDP_IDLE if config.pop(name, None)]
    if not config.get("min_num_params"):  # transformers fills it in
        config.pop("min_num_params", None)
    read_fsdp(entries_of({_FSDP_KEYS.get(key, key): value for key, value in config.items()}, "fsdp_config"), reading)


def _read_deepspeed(arguments: TrainingArguments, reading: Reading) -> None:
    """transformers fills in the "auto" values, and finds those that contradict an argument."""
    filled = HfTrainerDeepSpeedConfig(arguments.deepspeed)
    config = copy.deepcopy(filled.config)
    filled.trainer_config_process(arguments)
    if filled.mismatches:
        raise ShardwrightError(
            "the deepspeed config contradicts the TrainingArguments:", *filled.mismatches, 'Set these values to "auto".'
        )
    for name in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
        config.pop(name, None)
    config["gradient_clipping"] = 0
    read_deepspeed(entries_of(config, "the deepspeed argument"), reading)


def _read_others(arguments: TrainingArguments, reading: Reading) -> None:
    if arguments.bf16 or arguments.fp16:
        reading.options["precision"] = "bf16" if arguments.bf16 else "fp16"
    if arguments.torch_compile:
        backend = {"dynamo_backend": arguments.torch_compile_backend}
        read_accelerate(entries_of(backend, "torch_compile_backend"), reading)
    if parallelism := arguments.parallelism_config:
        read_parallelism_object(parallelism, "parallelism_config", reading)
    idle = ("torch_compile_mode", "ddp_bucket_cap_mb", "ddp_static_graph")
    reading.idle += [name for name in idle if getattr(arguments, name, None)]


def _refuse_unsupported(arguments: TrainingArguments) -> None:
    optim = getattr(arguments.optim, "value", arguments.optim)
    if optim in ("lomo", "adalomo") or optim.endswith("_layerwise"):
        plain = optim.removesuffix("_layerwise") if optim.endswith("_layerwise") else "adafactor"
        raise ShardwrightError(
            f"optim={optim!r} steps inside the backward pass, before the ranks' gradients are averaged.",
            f"Use optim={plain!r}.",
        )
    world = current_world()
    if arguments.save_on_each_node and world.local_size < world.size:
        raise ShardwrightError(
            "save_on_each_node is not supported: a checkpoint has a file from each rank, and all must reach them.",
            "Remove it, and put output_dir on a file system that the nodes share.",
        )


def _refuse_full_eval(arguments: TrainingArguments, options: Options) -> None:
    for name in ("fp16_full_eval", "bf16_full_eval"):
        if getattr(arguments, name) and all(each.shards_params for each in engines_for(options)):
            raise ShardwrightError(
                f"{name} casts the model for evaluation, and sharded weights cannot be cast.",
                f"Remove it. With {name.removesuffix('_full_eval')}=True, evaluation computes in 16 bits too.",
            )
