"""DeepSpeed's JSON config. A value of "auto" leaves the option to whatever else sets it."""

from collections.abc import Mapping

from shardwright.distributed.world import world_size
from shardwright.options import values
from shardwright.options.document import Entry
from shardwright.options.reading import Reading, is_on, warn_once
from shardwright.options.schema import CLIPS_BY_DEFAULT

_USED = """
    zero_optimization fp16 bf16 bfloat16 torch_autocast gradient_accumulation_steps gradient_clipping
    train_batch_size train_micro_batch_size_per_gpu optimizer scheduler
""".split()
_IDLE = """
    steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger tensorboard wandb comet
    csv_monitor zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients gradient_predivide_factor
    communication_data_type data_types activation_checkpointing aio checkpoint sparse_gradients disable_allgather
    autotuning compile timers graph_harvesting use_data_before_expert_parallelism seq_parallel_communication_data_type
    disable_python_gc log_level vocabulary_size datastates_ckpt nebula data_parallel_size
""".split()
_REFUSED = """
    amp pipeline expert_parallel quantization compression_training curriculum_learning data_efficiency
    progressive_layer_drop sparse_attention elasticity hybrid_engine quantize_training eigenvalue weight_quantization
""".split()
# Keys that are harmless at DeepSpeed's default alone: the key's check, that default, and what to do instead.
_DEFAULT_ONLY: dict[str, tuple[values.Check, object, str]] = {
    "gradient_allreduce_op": (values.one_of("mean", "sum"), "mean", "multiply the loss by the number of ranks"),
    "managed_gradient_accumulation": (values.flag, True, "call step() only where the weights should change"),
    "dataloader_drop_last": (values.flag, False, "give your DataLoader drop_last=True"),
    "deterministic_mode": (values.flag, False, "call torch.use_deterministic_algorithms(True) in the script"),
}
# What we do under FSDP alone, and our option for it.
_PARALLELISM = {"sequence_parallel_size": "context_parallel", "tensor_parallel": "tensor_parallel"}
KEYS = frozenset({*_USED, *_IDLE, *_REFUSED, *_DEFAULT_ONLY, *_PARALLELISM})

_SIZES = """
    reduce_bucket_size allgather_bucket_size sub_group_size stage3_prefetch_bucket_size stage3_max_live_parameters
    stage3_max_reuse_distance stage3_param_persistence_threshold stage3_model_persistence_threshold
""".split()
_SWITCHES = """
    allgather_partitions overlap_comm reduce_scatter contiguous_gradients round_robin_gradients
    use_multi_rank_bucket_allreduce stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential
""".split()
# DeepSpeed takes its stage-3 keys with or without their prefix.
_UNPREFIXED = {key.removeprefix("stage3_"): key for key in (*_SIZES, *_SWITCHES) if key.startswith("stage3_")}
_ZERO_IDLE = """
    stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
    gather_16bit_weights_on_model_save
    ignore_unused_parameters load_from_fp32_weights elastic_checkpoint legacy_stage1 memory_efficient_linear
    zero_hpz_partition_size mics_shard_size mics_hierarchical_params_gather cpu_offload_use_pin_memory
    stage3_module_granularity_threshold module_granularity_threshold log_trace_cache_warnings leaf_module
    enable_sanity_checks override_module_apply pipeline_loading_checkpoint compute_grad_norm parameter_alignment reflow
    retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory
""".split()
_ZERO_REFUSED = """
    zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zenflow zeropp_loco_param
""".split()
_OFFLOAD_IDLE = """
    pin_memory nvme_path buffer_count buffer_size max_in_cpu fast_init ratio pipeline pipeline_read pipeline_write
    super_offload cpuadam_cores_perc
""".split()
_HALF_IDLE = """
    auto_cast loss_scale loss_scale_window initial_scale_power hysteresis consecutive_hysteresis min_loss_scale
    immediate_grad_update check_grad_overflow lower_precision_safe_modules
""".split()
_HALF_REFUSED = "fp16_master_weights_and_grads bf16_master_weights_and_grads bf16_optimizer_states".split()
# Among an optimizer's `params`, these only say which class its `type` stands for.
_VARIANTS = ("torch_adam", "adam_w_mode")
_SCHEDULES = {
    "warmuplr": "which warms up along a logarithm and then holds the learning rate",
    "warmupdecaylr": "which warms up along a logarithm and then decays linearly",
    "warmupcosinelr": "which warms up along a logarithm and then decays along a cosine",
}


def read_deepspeed(document: Mapping[str, Entry], reading: Reading) -> None:
    given = reading.sort(document, (*_USED, *_DEFAULT_ONLY, *_PARALLELISM), _IDLE, _REFUSED)
    _refuse_parallelism(given)
    _require_defaults(given)
    reading.read_step_options(given)
    note_clipping(given, reading)
    _batch_sizes(given, reading)
    _precision(given, reading)
    for key in ("optimizer", "scheduler"):
        if key in given and given[key].section:
            _note_section(key, given[key], reading)
    if zero := given.get("zero_optimization"):
        _zero(zero, reading)
    else:
        reading.options.setdefault("engine", "ddp")


def _note_section(key: str, entry: Entry, reading: Reading) -> None:
    """Keeps an `optimizer` or `scheduler` until it is known whether the script has its own."""
    kind = entry.section.get("type")
    if kind is None or kind.unset:  # without one, DeepSpeed too uses the script's
        _refuse_numbers(entry)
        reading.idle.append(entry.name)
    else:
        reading.options.setdefault("sections", {})[key] = entry


def leave_to_the_script(key: str, entry: Entry) -> None:
    """Warns that the script's optimizer or scheduler is used in place of the one that DeepSpeed would build."""
    _refuse_numbers(entry)
    kind = entry.section["type"]
    built = f"{kind.value}, {_SCHEDULES[kind.text]}" if kind.text in _SCHEDULES else kind.value
    warn_once(
        f"{entry.where}: DeepSpeed would build its own {key}, {built}. shardwright uses the script's {key}, so the "
        f"results differ from DeepSpeed's unless that is the same. Remove {entry.name!r} to accept that."
    )


def _refuse_numbers(entry: Entry) -> None:
    params = entry.section["params"].section if "params" in entry.section else {}
    if fixed := [param for name, param in params.items() if name not in _VARIANTS and not param.unset]:
        raise fixed[0].error(
            f"the script's own {entry.name} is used, so {fixed[0].name}={fixed[0].value} would be ignored.",
            f"Set it in the script, and remove {entry.name!r} from the config.",
        )


def _refuse_parallelism(given: Mapping[str, Entry]) -> None:
    for key, option in _PARALLELISM.items():
        entry = given.get(key)
        if entry is None or entry.off or entry.text in ("1", "1.0"):
            continue
        size = entry.section.get("autotp_size") if isinstance(entry.value, dict) else entry
        raise entry.error(
            f"shardwright does not support {entry.name} under DeepSpeed, and ignoring it would change the results.",
            f"Use FSDP in place of this config: engine='fsdp', {option}={size.value if size else 'N'}.",
        )


def _require_defaults(given: Mapping[str, Entry]) -> None:
    for key, (check, default, instead) in _DEFAULT_ONLY.items():
        entry = given.get(key)
        if entry is not None and entry.checked(check) != default:
            raise entry.error(
                f"shardwright does not support {entry.name}={entry.value}, and ignoring it would change the results.",
                f"Remove it, and {instead}.",
            )


def note_clipping(given: Mapping[str, Entry], reading: Reading) -> None:
    """Records whether these settings leave clipping to DeepSpeed's default, which is not ours."""
    if "gradient_clipping" in given:
        reading.options[CLIPS_BY_DEFAULT] = False
    else:
        reading.options.setdefault(CLIPS_BY_DEFAULT, True)


def _batch_sizes(given: Mapping[str, Entry], reading: Reading) -> None:
    """The loader decides the batch size, but two sizes together say how many micro-batches make a step."""
    total, micro = given.get("train_batch_size"), given.get("train_micro_batch_size_per_gpu")
    if total and micro and "gradient_accumulation_steps" not in given:
        steps, rest = divmod(total.checked(values.count), micro.checked(values.count) * world_size())
        if rest:
            raise total.error(
                f"{total.name}={total.value} is not a multiple of {micro.value} samples on {world_size()} ranks.",
                "Set gradient_accumulation_steps instead.",
            )
        reading.options["accumulate"] = steps
    else:
        reading.idle += [entry.name for entry in (total, micro) if entry]


def _precision(given: Mapping[str, Entry], reading: Reading) -> None:
    chosen = {}
    for key in ("fp16", "bf16", "bfloat16", "torch_autocast"):
        if key in given:
            inner = reading.sort(given[key].section, ("enabled", "dtype"), _HALF_IDLE, _HALF_REFUSED)
            if is_on(inner.get("enabled")):
                dtype = inner["dtype"].checked(values.dtype) if "dtype" in inner else key
                chosen["bf16" if "bf" in str(dtype) else "fp16"] = given[key]
    if len(chosen) > 1:
        raise chosen["bf16"].error("fp16 and bf16 are both enabled.", "Choose one.")
    if chosen:
        (reading.options["precision"],) = chosen


def _zero(zero: Entry, reading: Reading) -> None:
    used = ("stage", "offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_param", "cpu_offload_params")
    given = reading.sort(zero.section, (*used, *_SIZES, *_SWITCHES, *_UNPREFIXED), _ZERO_IDLE, _ZERO_REFUSED)
    for short, key in _UNPREFIXED.items():
        if short in given:
            given.setdefault(key, given[short])
    devices = {
        key: reading.sort(given[key].section, ["device"], _OFFLOAD_IDLE).get("device")
        for key in ("offload_optimizer", "offload_param")
        if key in given
    }
    stage = given.get("stage") or (None if "stage" in zero.section else Entry("stage", "0", zero.where))
    optimizer = is_offloaded(devices.get("offload_optimizer")) or is_on(given.get("cpu_offload"))
    params = is_offloaded(devices.get("offload_param")) or any(is_on(given.get(key)) for key in used[-2:])
    set_stage(reading, stage, optimizer, params)
    tuning = {key: int(given[key].checked(values.size)) for key in _SIZES if key in given}
    tuning |= {key: is_on(given[key]) for key in _SWITCHES if key in given}
    if reading.options["engine"] == "deepspeed":
        reading.options["tuning"] = tuning
    else:
        reading.idle += tuning


def is_offloaded(device: Entry | None) -> bool:
    if device and device.text == "nvme":
        raise device.error("shardwright does not offload to nvme.", "Use cpu.")
    return bool(device and device.checked(values.one_of("cpu", "none")) == "cpu")


def set_stage(reading: Reading, stage: Entry | None, optimizer: bool, params: bool) -> None:
    if stage and stage.checked(values.number) == 0:
        reading.options["engine"] = "ddp"
        if optimizer or params:
            reading.idle.append("offload")
        return
    reading.options["engine"] = "deepspeed"
    if stage:
        reading.options["zero_stage"] = stage.checked(values.stage)
    if params and reading.options.get("zero_stage") == 3:
        reading.options["offload"] = "all"
        return
    if optimizer:
        reading.options["offload"] = "optimizer"
    if params:
        reading.idle.append("offload_param")
