"""Options, from arguments, variables and the three kinds of config file."""

import json
import os
import warnings

import pytest
import torch

import shardwright as sw
from harness import on_ranks, refusal, run_on_ranks, train_alone
from harness.programs import ROOT
from shardwright.options import resolve
from zoo.plain import Net
from zoo.real import llama

OURS = "engine: fsdp\nprecision: bf16\naccumulate: 4\nmax_grad_norm: 1.0\ncompile: false\ndtypes:\n  Head.*: fp32\n"
OLD_ACCELERATE = """
compute_environment: LOCAL_MACHINE
deepspeed_config: {}
distributed_type: FSDP
fp16: true
fsdp_config:
  min_num_params: 2000
  offload_params: true
  sharding_strategy: 1
"""
NEW_ACCELERATE = """
distributed_type: DEEPSPEED
downcast_bf16: 'no'
mixed_precision: no
deepspeed_config:
  gradient_accumulation_steps: 2
  gradient_clipping: auto
  offload_optimizer_device: cpu
  offload_param_device: none
  zero_stage: 3
"""
DEEPSPEED = {
    "bf16": {"enabled": True},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8, "allgather_bucket_size": "auto", "overlap_comm": True},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1,
    "train_batch_size": "auto",
}


@pytest.fixture
def read(tmp_path):
    def read(text, **arguments):
        (tmp_path / "config").write_bytes(text if isinstance(text, bytes) else text.encode())
        return resolve({"config": tmp_path / "config", **arguments})

    return read


def changed(options):
    return {
        name: value
        for name, value in vars(options).items()
        if value != getattr(sw.Options(), name) and name not in ("config", "sections")
    }


@pytest.mark.filterwarnings("ignore:shardwright")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            OURS,
            {
                "engine": "fsdp",
                "precision": "bf16",
                "accumulate": 4,
                "max_grad_norm": 1,
                "dtypes": {"Head.*": torch.float32},
            },
        ),
        (OLD_ACCELERATE, {"engine": "fsdp", "precision": "fp16", "offload": "all"}),
        (NEW_ACCELERATE, {"engine": "deepspeed", "zero_stage": 3, "accumulate": 2, "offload": "optimizer"}),
        (
            json.dumps(DEEPSPEED, indent="\t"),
            {"engine": "deepspeed", "zero_stage": 2, "precision": "bf16", "max_grad_norm": 1}
            | {"tuning": {"reduce_bucket_size": 500_000_000, "overlap_comm": True}},
        ),
        (
            '{"train_batch_size": 8, // a note\n"train_micro_batch_size_per_gpu": 2,}',
            {"engine": "ddp", "accumulate": 4},
        ),
        (OLD_ACCELERATE.replace("  ", "\t"), {"engine": "fsdp", "precision": "fp16", "offload": "all"}),
    ],
    ids=["ours", "old accelerate", "new accelerate", "deepspeed", "batch sizes", "tabs"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_each_kind_of_file_reads_the_same_in_any_encoding(read, text, expected, encoding):
    assert changed(read(text.replace("\n", "\r\n").encode(encoding))) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["", "\x1a"], ids=["plain", "ctrl-z"])
def test_letters_outside_ascii_keep_their_meaning(read, encoding, end):
    text = f"# 8 × A100, 5 €\nweights: \u201c/data/José/2–Groß\u201d\nprecision:\u00a0\u201cbf16\u201d\n{end}"
    assert changed(read(text.encode(encoding))) == {"weights": "/data/José/2–Groß", "precision": "bf16"}


def test_case_quotes_and_spellings_of_numbers_do_not_matter(read):
    typed = (
        'Engine: FSDP\nPRECISION: "BF16"\naccumulate: "4"\nmax-grad-norm: 1e0\ncompile: no\ndtypes: {Head.*: Float32}'
    )
    assert changed(read(typed)) == changed(read(OURS))


def test_a_key_may_be_repeated_with_the_same_value(read):
    assert changed(read(OURS + "engine: fsdp")) == changed(read(OURS))


def test_sagemakers_keys_are_reported_and_the_rest_is_read(read):
    text = "distributed_type: DATA_PARALLEL\nmixed_precision: bf16\nregion: eu-west-1\niam_role_name: trainers"
    with pytest.warns(UserWarning, match="no effect here: region, iam_role_name"):
        assert changed(read(text)) == {"engine": "ddp", "precision": "bf16"}


def test_arguments_win_over_variables_which_win_over_the_file(read, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_ACCUMULATE", "8")
    monkeypatch.setenv("SHARDWRIGHT_PRECISION", "fp16")
    options = read(OURS, precision="fp32")
    assert (options.engine, options.accumulate, options.precision) == ("fsdp", 8, "fp32")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("fsdp_sharding_strategy: SHARD_GRAD_OP", {}),
        ("sharding_strategy: 2", {}),
        ("fsdp_reshard_after_forward: false", {}),
        ("fsdp_reshard_after_forward: HYBRID_SHARD_ZERO2", {"shard_size": 4}),
    ],
)
def test_a_config_that_keeps_weights_for_the_backward_pass_gets_that(read, monkeypatch, line, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    text = f"distributed_type: FSDP\nfsdp_config:\n  {line}\n"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert changed(read(text)) == {"engine": "fsdp", "reshard": "backward", **expected}
    assert read(text, reshard="step").reshard == "step"
    assert changed(read(text, engine="ddp")) == {"engine": "ddp"}


@pytest.mark.parametrize(
    ("strategy", "flag", "expected"),
    [
        ("FULL_SHARD", "true", ("fsdp", "auto")),
        ("FULL_SHARD", "false", ("fsdp", "backward")),
        ("SHARD_GRAD_OP", "true", ("fsdp", "backward")),
        ("NO_SHARD", "false", ("ddp", "auto")),
    ],
)
def test_so_does_accelerate_launch_which_always_sets_both_variables(monkeypatch, strategy, flag, expected):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_SHARDING_STRATEGY", strategy)
    monkeypatch.setenv("FSDP_RESHARD_AFTER_FORWARD", flag)
    options = resolve({})
    assert (options.engine, options.reshard) == expected


def test_keys_without_effect_are_reported_once(read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read(OLD_ACCELERATE), read(OLD_ACCELERATE)
    (warning,) = caught
    assert "no effect here: compute_environment, min_num_params" in str(warning.message)


BOMB = "a: &a [x,x,x,x,x]\n" + "".join(
    f"{n}: &{n} [{f'*{p},' * 4}]\n" for p, n in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("engine: ddp\nprecison: bf16", ["config, line 2", "'precision'"]),
        ("\n\nengine: fdsp", ["line 3", "'fsdp'"]),
        ("engine: ddp\nengine: fsdp", ["line 2", "twice"]),
        ("engine: [ddp", ["not valid YAML"]),
        ("# engine: ddp", ["holds no settings"]),
        ("- engine", ["`key: value`"]),
        ("engine: !!python/object/apply:print [x]", ["tag", "not allowed"]),
        (BOMB, ["limit"]),
        ("a: " + "[" * 5000, ["limit"]),
        ("#" * 300_000, ["256 KiB"]),
        ("distributed_type: MEGATRON_LM", ["MEGATRON_LM"]),
        ("distributed_type: FSDP\nfsdp_config:\n  fsdp_ofload_params: true", ["line 3", "'fsdp_offload_params'"]),
        ('{"zero_optimization": {\n"stage": 3, "zero_quantized_weights": true}}', ["line 2", "change the results"]),
        ('{"optimizer": {"params": {"lr": 0.1}}}', ["lr=0.1", "script's own optimizer"]),
        ('{"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}', ["nvme"]),
    ],
    ids=range(15),
)
def test_a_mistake_gets_the_file_the_line_and_the_fix(read, text, phrases):
    with pytest.raises(sw.ShardwrightError) as caught:
        read(text)
    assert caught.type is sw.ShardwrightError and all(phrase in str(caught.value) for phrase in phrases)
    assert str(caught.value).count(", line ") <= 1


def test_a_wrong_option_gets_the_nearest_name(monkeypatch):
    for settings, phrase in [
        ({"acumulate": 2}, "'accumulate'"),
        ({"precision": "bf-16"}, "'bf16'"),
        ({"accumulate": 0}, "1 or more"),
    ]:
        with refusal(phrase):
            sw.explain(Net(), **settings)
    monkeypatch.setenv("SHARDWRIGHT_ENGIN", "ddp")
    with refusal("SHARDWRIGHT_ENGIN", "'engine'"):
        sw.explain(Net())


def test_what_accelerate_launch_exports_is_obeyed(monkeypatch):
    variables = {
        "USE_DEEPSPEED": "true",
        "DEEPSPEED_ZERO_STAGE": "1",
        "GRADIENT_CLIPPING": "0.5",
        "MIXED_PRECISION": "no",
    }
    monkeypatch.setattr(os, "environ", {f"ACCELERATE_{name}": value for name, value in variables.items()})
    assert changed(resolve({})) == {"engine": "deepspeed", "zero_stage": 1, "max_grad_norm": 0.5}


def train_with(job, config):
    job.options, job.shards_weights = {"config": config}, True
    make = llama if "parallel" in config.name else Net
    model, opt = job.start(make)
    assert job.data_size == (1 if make is llama else job.size)
    job.run(model, opt)
    job.assert_weights(model, train_alone(make, job.data_size, autocast=torch.bfloat16), 5e-3)


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*")), ids=lambda path: path.name)
def test_every_shipped_config_trains(config, tmp_path):
    run_on_ranks(train_with, 4 if "hybrid" in config.name else 2, "ddp", "sim", tmp_path, config=config)


TUNINGS = [
    {"overlap_comm": True, "reduce_bucket_size": 50, "allgather_bucket_size": 50, "sub_group_size": 100},
    {"contiguous_gradients": False, "reduce_scatter": False, "allgather_partitions": False},
    {"round_robin_gradients": True, "stage3_param_persistence_threshold": 40, "stage3_max_reuse_distance": 1e9},
    {"stage3_allgather_sequential": True, "max_live_parameters": 10},
]


@on_ranks(2, ["zero1", "zero2", "zero3"], tuning=TUNINGS)
def test_deepspeeds_tuning_keys_change_no_number(job, tuning):
    config = job.folder / f"{job.rank}.json"
    config.write_text(json.dumps({"zero_optimization": {"stage": job.options["zero_stage"], **tuning}}))
    job.assert_trains_as_alone(Net, config=config, accumulate=2)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"engine": "zero3"}, "engine='deepspeed', zero_stage=3"),
        ({"engine": "deepspeed_stage_2"}, "engine='deepspeed', zero_stage=2"),
        ({"precision": torch.bfloat16}, "precision='bf16'"),
        ({"precision": "float16"}, "precision='fp16'"),
        ({"fresh": True}, "a list of paths"),
        ({"fresh": ["head", torch.nn.Linear]}, "a list of paths"),
    ],
)
def test_a_likely_mistake_is_told_what_to_write(options, fix):
    with refusal(fix):
        sw.Options(**options)


def test_fresh_is_read_from_arguments_variables_and_files(read, monkeypatch):
    assert read("fresh: [score, head]").fresh == sw.Options(fresh={"head", "score"}).fresh == ("head", "score")
    monkeypatch.setenv("SHARDWRIGHT_FRESH", "score, head")
    assert resolve({}).fresh == ("head", "score")


def test_explain_checks_the_paths_of_fresh():
    with refusal("fresh: 'haed' matches nothing"):
        sw.explain(Net(), weights="file", fresh="haed")
