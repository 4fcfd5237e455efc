"""`shardwright explain`: the plan for a model that is built on the meta device, for a cluster that is not here."""

import argparse
import importlib
import json
import os
import runpy
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwright.arguments import Arguments
from shardwright.cli.adapted import add_model_flags, apply_model_flags, refuse_model_flags
from shardwright.cli.flags import add_option_flags, given_options
from shardwright.distributed.world import world_alone
from shardwright.engines import ENGINES
from shardwright.errors import ShardwrightError
from shardwright.log import size_text
from shardwright.options import resolve, values
from shardwright.planning.plan import Plan
from shardwright.planning.planner import make_plan
from shardwright.planning.report import Explanation

_ASSUMED_GIB, _BAR = 80, 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a transformers config (file, folder or hub name), or module:function")
    parser.add_argument("--world-size", default="1", help="ranks in the job")
    parser.add_argument("--device-memory", metavar="GIB", help=f"default: this machine's device's, else {_ASSUMED_GIB}")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    add_model_flags(parser)
    add_option_flags(parser)


def run(chosen: argparse.Namespace) -> int:
    options = resolve(given_options(chosen))
    world = world_alone("auto", values.count("--world-size", chosen.world_size))
    if options.device != "auto":
        try:
            world = replace(world, device=torch.device(options.device))
        except RuntimeError as error:
            raise ShardwrightError(f"--device {options.device} is not a device type of torch's.") from error
    if chosen.device_memory or world.device.type == "cpu" != options.device:
        world = replace(
            world, memory=int(values.positive("--device-memory", chosen.device_memory or _ASSUMED_GIB) * 2**30)
        )
    with torch.device("meta"):
        built = _build(chosen.model)
        objects = list(built) if isinstance(built, (tuple, list)) else [apply_model_flags(built, chosen)]
    if isinstance(built, (tuple, list)):
        refuse_model_flags(chosen)
    given = Arguments(objects, "explain")
    plan = Explanation(make_plan(given.surveys(options), given.optimizers, options, world, ENGINES, must_fit=False))
    if chosen.json:
        print(json.dumps(plan.to_dict(), indent=2))
    else:
        print(plan, end="\n\n")
        _print_engines(plan)
    return 0


def _build(name: str) -> Any:
    module, colon, function = name.rpartition(":")
    try:
        if not colon or os.path.exists(name):
            return _from_config(name)
        sys.path.insert(0, os.getcwd())
        names = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
        return names[function]()
    except Exception as error:
        raise ShardwrightError(
            f"{name} cannot be built ({type(error).__name__}: {error}).",
            "Name a transformers config (this needs transformers), or a function that returns a model.",
        ) from error


def _from_config(name: str) -> nn.Module:
    import transformers

    from shardwright._compat.from_config import build_from_config, is_pretrained_class

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if is_pretrained_class(kind):
        return build_from_config(kind, config)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(config)


def _print_engines(plan: Plan) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    capacity = plan.capacity or 1
    table = Table("", "engine", "weights", "gradients", "optimizer", "total", f"of {size_text(capacity)}", box=None)
    for label, memory in plan.alternatives.items():
        if not isinstance(memory, str):
            share = memory.total / capacity
            filled = min(max(round(share * _BAR), 1), _BAR)
            bar = Text(f"{'█' * filled}{'░' * (_BAR - filled)} {share:.0%}", "red" if share > 1 else "green")
            sizes = map(size_text, (memory.weights, memory.gradients, memory.optimizer, memory.total))
            table.add_row("→" if label == plan.capabilities.label else "", label, *sizes, bar)
    console = Console()
    console.width = max(console.width, 110)
    console.print(table)
    for label, why in plan.alternatives.items():
        if isinstance(why, str):
            print(f"   {label} cannot: {why}")
