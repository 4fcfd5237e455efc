"""What programs may rely on. These lists only ever grow."""

import dataclasses
import inspect

import shardwright as sw
from shardwright import cli

SIGNATURES = {
    "EMA": "model, decay",
    "backward": "loss, weight=None",
    "clip_grad_norm_": "target, max_norm",
    "device_of": "model",
    "explain": "*objects, world_size=None, **settings",
    "export": "model, path, dtype=None",
    "gather": "value, loader=None",
    "load": "path, *objects, missing_ok=False",
    "mean": "value, weight=None",
    "normalize": "*objects, **settings",
    "prepare": "*objects, **settings",
    "save": "path, *objects, extras=None, background=False, keep=None, trainable_only=False",
    "seed": "n",
    "state_dict": "model",
    "unwrap": "model",
    "world": "device=None, timeout=None",
}
OPTIONS = {
    **dict.fromkeys(["engine", "device", "precision"], "auto"),
    **dict.fromkeys("zero_stage max_grad_norm weights blocks shard_size offload comm_hook timeout config".split()),
    **dict.fromkeys(["activation_checkpointing", "compile", "sync_batchnorm", "find_unused"], False),
    **{"dtypes": {}, "hidden": {}, "accumulate": 1, "shard_data": True, "audit": True},
}
AS_FLAGS = [f"--{name.replace('_', '-')}" for name in OPTIONS]
FLAGS = {
    "launch": [*"--nproc --nnodes --node-rank --rdzv-endpoint --max-restarts -m --module".split(), *AS_FLAGS],
    "explain": ["--world-size", "--device-memory", "--json", *AS_FLAGS],
    "check": ["--engines", "--nproc", "--steps", "--timeout"],
    "export": ["--dtype", "--model", "--ema"],
    "doctor": ["--nproc", "--json"],
}
PLAN = """
    engine zero_stage reason precision world_size device device_memory parameters trained_parameters optimizers blocks
    registered cast moved memory fits engines warnings
""".split()


def test_names_and_arguments():
    assert set(sw.__all__) == {*SIGNATURES, "Accelerator", "Options", "ShardwrightError"}
    for name, expected in SIGNATURES.items():
        arguments = inspect.signature(getattr(sw, name)).parameters.values()
        assert ", ".join(str(argument.replace(annotation=argument.empty)) for argument in arguments) == expected


def test_options_and_their_defaults():
    assert {f.name: getattr(sw.Options(), f.name) for f in dataclasses.fields(sw.Options) if f.init} == OPTIONS


def test_the_plans_json():
    import torch

    assert list(sw.explain(torch.nn.Linear(1, 1)).to_dict()) == PLAN


def test_commands_and_flags():
    assert cli.COMMANDS.keys() == FLAGS.keys()
    for command, expected in FLAGS.items():
        flags = {flag for flag in cli.parser_for(command)._option_string_actions if not flag.startswith("--no-")}
        assert flags == {"-h", "--help", *expected}
