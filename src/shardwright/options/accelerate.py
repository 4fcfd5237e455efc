"""accelerate's YAML config, of any version, and the variables that `accelerate launch` makes of it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.options import values
from shardwright.options.deepspeed import is_offloaded, note_clipping, read_deepspeed, set_stage
from shardwright.options.document import Entry, read_document
from shardwright.options.parallelism import SIZES, read_parallelism
from shardwright.options.reading import Reading, is_on

_LAUNCH = "num_processes num_machines machine_rank main_process_ip main_process_port gpu_ids".split()
_USED = """
    distributed_type mixed_precision fp16 use_cpu fsdp_config deepspeed_config dynamo_config dynamo_backend
    parallelism_config gradient_accumulation_steps
""".split()
_IDLE = """
    compute_environment debug rdzv_backend same_network main_training_function enable_cpu_affinity mpirun_config
    ipex_config downcast_bf16 tpu_name tpu_zone tpu_use_cluster tpu_use_sudo tpu_vm tpu_env command_file commands
    fp8_config megatron_lm_config
    ec2_instance_type iam_role_name image_uri profile region base_job_name pytorch_version transformers_version
    py_version sagemaker_inputs_file sagemaker_metrics_file additional_args
""".split()
KEYS = frozenset({*_LAUNCH, *_USED, *_IDLE})

_FSDP_USED = """
    version sharding_strategy reshard_after_forward offload_params activation_checkpointing
    transformer_layer_cls_to_wrap
""".split()
_FSDP_IDLE = """
    auto_wrap_policy min_num_params backward_prefetch backward_prefetch_policy forward_prefetch state_dict_type
    use_orig_params sync_module_states cpu_ram_efficient_loading ignored_modules activation_checkpointing_offload
""".split()
_DEEPSPEED_USED = """
    deepspeed_config_file zero_stage gradient_accumulation_steps gradient_clipping offload_optimizer_device
    offload_param_device
""".split()
_DEEPSPEED_IDLE = """
    zero3_init_flag zero3_save_16bit_model offload_optimizer_nvme_path offload_param_nvme_path deepspeed_hostfile
    deepspeed_multinode_launcher deepspeed_exclusion_filter deepspeed_inclusion_filter deepspeed_moe_layer_cls_names
    seq_parallel_communication_data_type
""".split()
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_MULTI = [f"multi_{kind}" for kind in ("cpu", "gpu", "xpu", "npu", "mlu", "musa", "sdaa", "hpu", "neuron")]
_MULTI.append("data_parallel")  # as SageMaker calls it


def read_accelerate(document: Mapping[str, Entry], reading: Reading) -> None:
    given = reading.sort(document, _USED, (*_IDLE, *_LAUNCH))
    reading.launch |= {key: document[key] for key in _LAUNCH if key in document and not document[key].unset}
    kind = "no"
    if (entry := given.get("distributed_type")) and not entry.off:
        if entry.text in ("xla", "tpu", "megatron_lm", "model_parallel"):
            raise entry.error(f"shardwright does not support {entry.value}.", "Use MULTI_GPU, FSDP or DEEPSPEED.")
        kind = entry.checked(values.one_of("no", *_MULTI, "fsdp", "deepspeed"))
    if is_on(given.get("use_cpu")) or kind == "multi_cpu":
        reading.options["device"] = "cpu"
    _precision(given, reading)
    reading.read_step_options(given)
    dynamo = given["dynamo_config"].section if "dynamo_config" in given else {}
    reading.idle += [entry.name for key, entry in dynamo.items() if key != "dynamo_backend"]
    if (backend := dynamo.get("dynamo_backend", given.get("dynamo_backend"))) and not backend.off:
        reading.options["compile"] = bool(backend.checked(values.one_of("inductor")))
    for name, read in (("fsdp", read_fsdp), ("deepspeed", _read_deepspeed_section)):
        section = given[f"{name}_config"].section if f"{name}_config" in given else {}
        if kind == name:
            read(section, reading)
        elif section:
            reading.idle.append(f"{name}_config")
    if kind in _MULTI:
        reading.options["engine"] = "ddp"
    if "parallelism_config" in given:
        read_parallelism(given["parallelism_config"].section, reading)


def _precision(given: Mapping[str, Entry], reading: Reading) -> None:
    entry = given.get("mixed_precision")
    if entry and entry.text == "fp8":
        raise entry.error("shardwright does not support fp8.", "Use bf16.")
    if entry and not entry.off:
        reading.options["precision"] = entry.checked(values.one_of("no", "bf16", "fp16"))
    elif is_on(given.get("fp16")):
        reading.options["precision"] = "fp16"


def read_fsdp(section: Mapping[str, Entry], reading: Reading) -> None:
    prefixed = {f"fsdp_{key.removeprefix('fsdp_')}": entry for key, entry in section.items()}
    given = reading.sort(prefixed, [f"fsdp_{key}" for key in _FSDP_USED], [f"fsdp_{key}" for key in _FSDP_IDLE])
    reading.options["engine"] = "fsdp"
    reading.options.pop("reshard", None)  # a plugin's strategy replaces the launcher's
    for entry in filter(None, map(given.get, ("fsdp_sharding_strategy", "fsdp_reshard_after_forward"))):
        names = {"true": _STRATEGIES[0], "false": _STRATEGIES[1]} | {str(i): s for i, s in enumerate(_STRATEGIES, 1)}
        strategy = names.get(entry.text) or entry.checked(values.one_of(*_STRATEGIES))
        if strategy == "no_shard":
            reading.options["engine"] = "ddp"
        elif strategy.startswith("hybrid") and os.environ.get("LOCAL_WORLD_SIZE", "").isdecimal():
            reading.options["shard_size"] = int(os.environ["LOCAL_WORLD_SIZE"])
        elif strategy.startswith("hybrid"):
            reading.idle.append(entry.name if strategy == "hybrid_shard" else f"the hybrid sharding of {entry.name}")
        if strategy in ("shard_grad_op", "hybrid_shard_zero2"):
            reading.options["reshard"] = "backward"
    if reading.options["engine"] == "ddp":
        reading.options.pop("reshard", None)
    if is_on(given.get("fsdp_offload_params")):
        reading.options["offload"] = "all"
    if is_on(given.get("fsdp_activation_checkpointing")):
        reading.options["activation_checkpointing"] = True
    if classes := given.get("fsdp_transformer_layer_cls_to_wrap"):
        reading.options["blocks"] = classes.checked(values.blocks)


def _read_deepspeed_section(section: Mapping[str, Entry], reading: Reading) -> None:
    given = reading.sort(section, _DEEPSPEED_USED, _DEEPSPEED_IDLE)
    reading.read_step_options(given)
    note_clipping(given, reading)
    offloads = (is_offloaded(given.get(f"offload_{what}_device")) for what in ("optimizer", "param"))
    set_stage(reading, given.get("zero_stage"), *offloads)
    if entry := given.get("deepspeed_config_file"):
        path = Path(str(entry.value)).expanduser()  # accelerate takes it from the working folder
        read_deepspeed(read_document(path if path.exists() else reading.folder / path), reading)
    if reading.options["engine"] == "ddp":
        reading.options.pop("zero_stage", None)


def from_environment(env: Mapping[str, str]) -> dict[str, Any]:
    """Returns the options that `accelerate launch` exports. It sets every variable, so idle ones are not reported."""

    def section(prefix: str, keys: list[str], **renamed: str) -> dict[str, Entry]:
        names = {key: renamed.get(key, prefix + key.upper()) for key in keys}
        return {key: Entry(name, env[name], "the environment") for key, name in names.items() if name in env}

    document = section("ACCELERATE_", ["mixed_precision", "use_cpu", "dynamo_backend", "gradient_accumulation_steps"])
    switches = section("ACCELERATE_USE_", ["fsdp", "deepspeed", "megatron_lm", "parallelism_config"])
    sections = {
        "fsdp": section("FSDP_", _FSDP_USED, transformer_layer_cls_to_wrap="FSDP_TRANSFORMER_CLS_TO_WRAP"),
        "deepspeed": section(
            "ACCELERATE_DEEPSPEED_",
            _DEEPSPEED_USED,
            deepspeed_config_file="ACCELERATE_DEEPSPEED_CONFIG_FILE",
            gradient_clipping="ACCELERATE_GRADIENT_CLIPPING",
        ),
        "parallelism": section("PARALLELISM_CONFIG_", list(SIZES)),
    }
    for name, switch in switches.items():
        if is_on(switch) and name != "parallelism_config":
            document["distributed_type"] = Entry(switch.name, name.upper(), switch.where)
        if is_on(switch) and (kind := name.removesuffix("_config")) in sections:
            document[f"{kind}_config"] = Entry(switch.name, sections[kind], switch.where)
    reading = Reading()
    read_accelerate(document, reading)
    return reading.options
