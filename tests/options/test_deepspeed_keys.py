"""A config that DeepSpeed accepts means the same here, or says where it does not."""

import json
import warnings

import pytest

from harness import on_ranks, refusal
from shardwright.errors import ShardwrightError
from shardwright.options import reading, resolve
from zoo.plain import Net

ZERO = {"zero_optimization": {"stage": 2}}
YAML = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives the options of a config, and the warnings about it as one text."""

    def read(config, **arguments):
        monkeypatch.setattr(reading, "_reported", set())
        if config is not None:
            arguments["config"] = tmp_path / ("config.yaml" if isinstance(config, str) else "config.json")
            arguments["config"].write_text(config if isinstance(config, str) else json.dumps(config))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            options = resolve(arguments)
            resolve(arguments)
        return options, "\n".join(str(warning.message) for warning in caught)

    return read


@pytest.mark.parametrize("config", [ZERO, {**ZERO, "gradient_clipping": "auto"}, {"bf16": {"enabled": True}}, YAML])
def test_a_config_that_deepspeed_would_clip_by_default_warns_once_and_clips_nothing(read, config):
    options, said = read(config)
    assert options.max_grad_norm is None
    assert said.count("no number for gradient_clipping") == 1 and "1.0" in said and "config." in said


def test_so_do_the_variables_of_accelerate_launch(read, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert "gradient_clipping" in read(None)[1]
    assert read({**ZERO, "gradient_clipping": 0})[1] == ""


@pytest.mark.parametrize(
    ("config", "arguments", "norm"),
    [
        ({**ZERO, "gradient_clipping": 1.0}, {}, 1.0),
        ({**ZERO, "gradient_clipping": 0}, {}, None),
        (YAML + "  gradient_clipping: 0.0\n", {}, None),
        (ZERO, {"max_grad_norm": 0.5}, 0.5),
        (ZERO, {"max_grad_norm": None}, None),
        ("engine: deepspeed", {}, None),
    ],
)
def test_saying_how_to_clip_ends_the_warning(read, config, arguments, norm):
    options, said = read(config, **arguments)
    assert (options.max_grad_norm, said) == (norm, "")


OWN_OPTIMIZER = {"type": "AdamW", "params": {"lr": "auto", "adam_w_mode": True, "torch_adam": True}}
OWN_SCHEDULER = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
QUIET = {**ZERO, "gradient_clipping": 0}


@pytest.mark.parametrize("source", ["config", "accelerate launch"])
def test_what_deepspeed_would_build_itself_is_named_with_the_difference(read, source, tmp_path, monkeypatch):
    config = {**QUIET, "optimizer": OWN_OPTIMIZER, "scheduler": OWN_SCHEDULER}
    if source == "accelerate launch":
        (tmp_path / "zero.json").write_text(json.dumps(config))
        monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
        monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(tmp_path / "zero.json"))
    options, said = read(config if source == "config" else None)
    optimizer, scheduler = said.splitlines()
    assert options.zero_stage == 2
    assert "its own optimizer, AdamW" in optimizer and "the script's optimizer" in optimizer
    assert "WarmupLR, which warms up" in scheduler and "differ from DeepSpeed's" in scheduler


def test_removing_those_sections_ends_the_warnings(read):
    assert read(QUIET)[1] == read({**QUIET, "optimizer": {}, "scheduler": None})[1] == ""


def test_a_number_beside_torch_adam_is_still_refused(read):
    with refusal("eps=0.1", "script's own optimizer"):
        read({**QUIET, "optimizer": {"type": "Adam", "params": {"torch_adam": True, "eps": 0.1}}})


def test_sequence_parallelism_is_asked_for_by_its_size_and_not_by_its_dtype(read):
    config = YAML + "  seq_parallel_communication_data_type: fp32\nparallelism_config:\n  parallelism_config_sp_size: "
    assert read(config + "1")[0].zero_stage == 2
    assert read(config + "1")[0].context_parallel == 1
    assert read(config + "4")[0].context_parallel == 4


def top_level_keys():
    """No model lists these, so they are the ones that DeepSpeed asks a config for."""
    from deepspeed.runtime.config import DeepSpeedConfig

    asked = set()

    class Recording(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def keys(self):
            return self

    DeepSpeedConfig(Recording(train_batch_size=1))
    return asked


def keys_of_sections():
    """Each key's path, by name and by alias, with its default."""
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero import offload_config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    models = {
        ("fp16",): DeepSpeedFP16Config,
        ("bf16",): DeepSpeedBF16Config,
        ("zero_optimization",): DeepSpeedZeroConfig,
        ("zero_optimization", "offload_param"): offload_config.DeepSpeedZeroOffloadParamConfig,
        ("zero_optimization", "offload_optimizer"): offload_config.DeepSpeedZeroOffloadOptimizerConfig,
    }
    return {
        (*section, key): field.default if isinstance(field.default, (int, float, str)) else None
        for section, model in models.items()
        for name, field in model.model_fields.items()
        for key in (name, field.alias or name)
    }


def config_with(path, value):
    config = section = {"gradient_clipping": 0, "zero_optimization": {"stage": 3}}
    for name in path[:-1]:
        section = section.setdefault(name, {})
    section[path[-1]] = value
    return config


def test_every_key_of_deepspeeds_is_accepted_at_its_default(read):
    pytest.importorskip("deepspeed")
    keys = {(key,): None for key in top_level_keys()} | keys_of_sections()
    assert len(keys) > 120
    for path, default in keys.items():
        read(config_with(path, default))


def test_every_switch_of_deepspeeds_is_honoured_or_reported_or_refused_by_name(read):
    pytest.importorskip("deepspeed")
    switches = {path: default for path, default in keys_of_sections().items() if isinstance(default, bool)}
    assert len(switches) > 30
    for path, default in switches.items():
        try:
            options, said = read(config_with(path, not default))
        except ShardwrightError as error:
            assert f"does not support {path[-1]}" in str(error)
        else:
            honoured = vars(options) != vars(read(config_with(path, default))[0])
            assert honoured != (path[-1] in said.partition("no effect here")[2]), path


@pytest.mark.parametrize(
    ("path", "harmless", "harmful"),
    [
        (("bf16", "bf16_master_weights_and_grads"), False, True),
        (("bf16", "bf16_optimizer_states"), False, True),
        (("gradient_allreduce_op",), "mean", "sum"),
        (("managed_gradient_accumulation",), True, False),
        (("dataloader_drop_last",), False, True),
        (("deterministic_mode",), False, True),
        (("sequence_parallel_size",), 1, 2),
        (("expert_parallel",), {"enabled": False}, {"enabled": True}),
    ],
    ids=lambda value: value[-1] if isinstance(value, tuple) else "",
)
def test_a_key_that_would_change_the_results_is_refused_only_where_it_would(read, path, harmless, harmful):
    assert read(config_with(path, harmless))[0].zero_stage == 3
    with refusal(f"does not support {path[-1]}", "change the results"):
        read(config_with(path, harmful))


def test_stage_3_keys_count_without_their_prefix(read):
    options, _ = read(config_with(("zero_optimization", "prefetch_bucket_size"), 1000))
    assert options.tuning == {"stage3_prefetch_bucket_size": 1000}


@on_ranks(2, ["zero2"], ["cpu"])
def test_keys_without_effect_leave_the_numbers_of_plain_pytorch(job):
    zero = {"stage": 2, "parameter_alignment": True, "compute_grad_norm": False, "enable_sanity_checks": True}
    config = job.folder / f"{job.rank}.json"
    config.write_text(json.dumps({"zero_optimization": zero, "disable_python_gc": True}))
    job.assert_trains_as_alone(Net, config=config)
