"""Translates the arguments of `accelerate.Accelerator` into our options."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import utils
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

from shardwright.distributed.world import world_size
from shardwright.engines import DDP
from shardwright.errors import ShardwrightError
from shardwright.options import resolve
from shardwright.options.accelerate import from_environment, read_accelerate, read_fsdp
from shardwright.options.deepspeed import read_deepspeed
from shardwright.options.document import entries_of
from shardwright.options.parallelism import read_parallelism_object
from shardwright.options.reading import Reading

# Arguments that the parent class never sees, since it would start engines of its own.
TRANSLATED = (
    *("mixed_precision", "cpu", "deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "parallelism_config"),
    *("torch_tp_plugin", "dynamo_backend", "dynamo_plugin"),
)
_FSDP_IDLE = """
    ignored_modules min_num_params backward_prefetch forward_prefetch param_init_fn cpu_ram_efficient_loading
    activation_checkpointing_offload
""".split()
_HOOKS = {"no": None, "fp16": "fp16", "bf16": "bf16", "power_sgd": "powersgd"}
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def unsupported(what: str, fix: str = "Remove it, or use accelerate's own Accelerator.") -> ShardwrightError:
    return ShardwrightError(f"shardwright does not support {what}.", fix)


def report_idle(call: str, arguments: dict[str, bool]) -> None:
    """Warns, once, of those of the arguments that were given, which have no effect."""
    Reading(idle=[name for name, is_given in arguments.items() if is_given]).report(call)


def translate(arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options that were given outright, and those of plugins and the launcher, which ours may override."""
    if arguments.get("megatron_lm_plugin") is not None:
        raise unsupported("megatron_lm_plugin", "Remove it. FSDP has tensor_parallel and context_parallel.")
    reading = Reading(options=from_environment(os.environ))
    if plugin := arguments.get("fsdp_plugin"):
        _fsdp(plugin, reading)
    if plugin := deepspeed_plugin(arguments):
        config = {key: value for key, value in plugin.deepspeed_config.items() if key != "steps_per_print"}
        read_deepspeed(entries_of(_without_defaults(config), "DeepSpeedPlugin"), reading)
    if parallelism := arguments.get("parallelism_config"):
        read_parallelism_object(parallelism, "ParallelismConfig", reading)
    elif plugin := arguments.get("torch_tp_plugin"):
        read_parallelism_object(utils.ParallelismConfig(tp_size=plugin.tp_size), "torch_tp_plugin", reading)
    for handler in arguments.get("kwargs_handlers") or ():
        _handler(handler, reading)
    reading.idle += _idle_arguments(arguments)
    reading.report("the Accelerator's arguments")

    backend = getattr(arguments.get("dynamo_plugin"), "backend", arguments.get("dynamo_backend"))
    keys = {"mixed_precision": arguments.get("mixed_precision"), "dynamo_backend": backend}
    said = Reading()
    read_accelerate(entries_of({key: getattr(v, "value", v) for key, v in keys.items()}, "Accelerator()"), said)
    if keys["mixed_precision"] is not None:
        said.options.setdefault("precision", "auto")
    return said.options | ({"device": "cpu"} if arguments.get("cpu") else {}), reading.options


def with_default_engine(settings: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Adds the engine for several ranks, unless one is implied: DDP as in accelerate, or FSDP if they share batches."""
    if "engine" in defaults or world_size() == 1:
        return defaults
    options = resolve(settings, {"engine": DDP.engine, **defaults})
    shares_batches = options.context_parallel * options.tensor_parallel > 1
    return {"engine": "fsdp" if shares_batches else DDP.engine, **defaults}


def _idle_arguments(arguments: dict[str, Any]) -> list[str]:
    idle = _switched_on(arguments.get("project_config"), "save_on_each_node")
    idle += _switched_on(deepspeed_plugin(arguments), "transformer_moe_cls_names")
    dynamo = arguments.get("dynamo_plugin")
    idle += _switched_on(dynamo, "fullgraph", "dynamic", "options", "disable", "use_regional_compilation")
    if dynamo and dynamo.mode not in (None, "default"):
        idle.append("mode")
    if not arguments.get("device_placement", True):
        idle.append("device_placement=False for models and optimizers")
    return idle


def _switched_on(settings: object, *names: str) -> list[str]:
    return [name for name in names if getattr(settings, name, None)]


def deepspeed_plugin(arguments: dict[str, Any]) -> Any:
    plugin = arguments.get("deepspeed_plugin") or arguments.get("deepspeed_plugins")
    if isinstance(plugin, dict) and len(plugin) > 1:
        raise unsupported("several DeepSpeed plugins", "Pass one: every model can be prepared with it.")
    return next(iter(plugin.values())) if isinstance(plugin, dict) else plugin


def _without_defaults(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: _without_defaults(value) if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in kept.items() if value is not None and not key.endswith("on_model_save")}


def _fsdp(plugin: Any, reading: Reading) -> None:
    strategy = plugin.reshard_after_forward if plugin.reshard_after_forward is not None else plugin.sharding_strategy
    offload = plugin.cpu_offload
    section = {
        "sharding_strategy": getattr(strategy, "name", strategy),
        "offload_params": getattr(offload, "offload_params", offload is True or "CPUOffload" in type(offload).__name__),
        "activation_checkpointing": plugin.activation_checkpointing,
        "transformer_layer_cls_to_wrap": plugin.transformer_cls_names_to_wrap,
    }
    reading.idle += _switched_on(plugin, *_FSDP_IDLE)
    if plugin.auto_wrap_policy not in (None, transformer_auto_wrap_policy):  # which is what we do
        reading.idle.append("auto_wrap_policy")
    read_fsdp(entries_of(section, "FullyShardedDataParallelPlugin"), reading)
    if precision := _PRECISIONS.get(getattr(plugin.mixed_precision_policy, "param_dtype", None)):  # type: ignore[arg-type]
        reading.options["precision"] = precision


def _handler(handler: Any, reading: Reading) -> None:
    if "Recipe" in type(handler).__name__:
        raise unsupported(f"fp8 ({type(handler).__name__})")
    if isinstance(handler, utils.InitProcessGroupKwargs):
        reading.options["timeout"] = handler.timeout.total_seconds()
        if handler.init_method not in (None, "env://"):
            raise unsupported("init_method", "Call torch.distributed.init_process_group() yourself; it is adopted.")
    elif isinstance(handler, utils.GradScalerKwargs) and not handler.enabled:
        raise unsupported("fp16 without loss scaling (GradScalerKwargs(enabled=False))", "Use bf16.")
    elif isinstance(handler, utils.DistributedDataParallelKwargs):
        hook = handler.comm_hook.value
        if hook not in _HOOKS or handler.comm_wrapper.value != "no" or handler.comm_state_option:
            raise unsupported("comm_wrapper, comm_state_option or batched PowerSGD")
        if reading.options.get("engine", "ddp") == "ddp":  # as in accelerate, they are for DDP alone
            reading.options |= {"find_unused": handler.find_unused_parameters, "comm_hook": _HOOKS[hook]}
        changed = [f.name for f in dataclasses.fields(handler) if getattr(handler, f.name) != f.default]
        reading.idle += [name for name in changed if not name.startswith(("comm_", "find_unused", "gradient_as"))]
