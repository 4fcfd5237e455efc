"""What programs may rely on. These lists only ever grow."""

import dataclasses
import inspect
import re

import pytest

import shardwright as sw
from shardwright import cli
from shardwright.distributed.world import World

SIGNATURES = {
    "EMA": "model, decay",
    "backward": "loss, weight=None",
    "clip_grad_norm_": "target, max_norm",
    "device_of": "model",
    "explain": "*objects, world_size=None, example=None, **settings",
    "export": "model, path, dtype=None, original_keys=False",
    "gather": "value, loader=None, grad=None",
    "load": "path, *objects, missing_ok=False",
    "mean": "value, weight=None",
    "normalize": "*objects, **settings",
    "prepare": "*objects, example=None, **settings",
    "save": "path, *objects, extras=None, background=False, keep=None, trainable_only=False",
    "seed": "n",
    "state_dict": "model",
    "trainer": "cls, example=None, **options",
    "unsharded": "model, device=None",
    "unwrap": "model",
    "world": "device=None, timeout=None",
}
OPTIONS = {
    **dict.fromkeys(["engine", "device", "precision", "reshard"], "auto"),
    **dict.fromkeys("zero_stage max_grad_norm weights blocks shard_size offload comm_hook timeout config".split()),
    **dict.fromkeys(["activation_checkpointing", "chunked_loss", "compile", "sync_batchnorm", "find_unused"], False),
    **{"dtypes": {}, "hidden": {}, "fresh": (), "accumulate": 1, "shard_data": True, "audit": True},
    **dict.fromkeys(["context_parallel", "tensor_parallel"], 1),
}
AS_FLAGS = [f"--{name.replace('_', '-')}" for name in OPTIONS] + ["--activation-checkpointing=auto"]
FLAGS = {
    "launch": [*"--nproc --nnodes --node-rank --rdzv-endpoint --max-restarts -m --module --drop-in".split(), *AS_FLAGS],
    "explain": [
        *"--world-size --device-memory --batch --4bit --lora --json".split(),
        *"--quantize --double-quant --lora-rank --lora-targets".split(),
        *AS_FLAGS,
    ],
    "check": ["--engines", "--nproc", "--steps", "--timeout", "--drop-in", "--context-parallel", "--tensor-parallel"],
    "export": ["--dtype", "--model", "--ema", "--original-keys"],
    "doctor": ["--nproc", "--json"],
}
PLAN = """
    engine zero_stage reason precision world_size device device_memory parameters trained_parameters four_bit optimizers
    blocks recomputed reshard registered cast moved memory gathered fits forecast engines warnings
    mesh context_parallel tensor_parallel split replicated
""".split()


def test_names_and_arguments():
    assert set(sw.__all__) == {*SIGNATURES, "Accelerator", "Options", "ShardwrightError"}
    for name, expected in SIGNATURES.items():
        arguments = inspect.signature(getattr(sw, name)).parameters.values()
        assert ", ".join(str(argument.replace(annotation=argument.empty)) for argument in arguments) == expected


def public_callables():
    """Functions, classes, and the methods that we define, by name. Only `world()` constructs a `World`."""
    found = {name: getattr(sw, name) for name in sw.__all__}
    for kind in [*filter(inspect.isclass, found.values()), World]:
        ours = [base for base in kind.__mro__ if base.__module__.startswith("shardwright")]
        methods = {name: getattr(kind, name) for base in ours for name in vars(base) if not name.startswith("_")}
        found |= {f"{kind.__name__}.{name}": each for name, each in methods.items() if inspect.isfunction(each)}
    return found


def test_each_documents_its_arguments_and_has_an_example():
    missing = []
    for name, thing in public_callables().items():
        text = inspect.cleandoc(thing.__doc__ or "")
        section = re.search(r"(?m)^Args:\n((?: .*\n?)+)", text)
        documented = re.findall(r"(?m)^    \**(\w+):", section[1]) if section else []
        signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
        arguments = [argument for argument in signature.parameters if argument != "self"]
        missing += [f"{name}: {argument}" for argument in arguments if argument not in documented]
        missing += [f"{name}: has no argument {argument}" for argument in documented if argument not in arguments]
        if "\nExample:\n" not in text:
            missing.append(f"{name}: Example")
    if missing:
        pytest.fail("\n".join(["The docstrings lack:", *missing]), pytrace=False)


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
