"""`shardwright explain`: the plan for a model that is built on the meta device, for a cluster that is not here."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from shardwright.arguments import Arguments
from shardwright.cli.adapted import add_model_flags, apply_model_flags, refuse_model_flags
from shardwright.cli.batches import batches_for, leaves_out_images, parse_batch
from shardwright.cli.flags import add_option_flags, given_options
from shardwright.cli.models import build
from shardwright.distributed.world import world_alone
from shardwright.engines import ENGINES
from shardwright.errors import ShardwrightError
from shardwright.fitting import forecast
from shardwright.fitting.examples import batch_size_of, resized
from shardwright.log import size_text
from shardwright.options import resolve, values
from shardwright.planning.example import Example
from shardwright.planning.plan import Plan
from shardwright.planning.planner import make_plan
from shardwright.planning.report import Explanation

_ASSUMED_GIB, _BAR = 80, 24
_EXAMPLES = (Mapping, tuple, torch.Tensor)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a transformers or diffusers config (file, folder or hub name), or module:function"
    )
    parser.add_argument("--world-size", help="ranks in the job (default: the fewest that the options allow)")
    parser.add_argument("--device-memory", metavar="GIB", help=f"default: this machine's device's, else {_ASSUMED_GIB}")
    parser.add_argument(
        "--batch",
        metavar="SIZES",
        help="a rank's micro-batch, whole under --context-parallel: 2x4096 tokens, or 8 or 8x224x224 images",
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    add_model_flags(parser)
    add_option_flags(parser)
    parser.set_defaults(parse=_parse)


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """No script follows here, so the switch may have its value as a word of its own."""
    switch = "--activation-checkpointing"
    if (switch, "auto") in pairwise(words):
        index = list(pairwise(words)).index((switch, "auto"))
        words = [*words[:index], f"{switch}=auto", *words[index + 2 :]]
    return parser.parse_args(words)


def run(chosen: argparse.Namespace) -> int:
    options = resolve(given_options(chosen))
    fewest = options.context_parallel * options.tensor_parallel
    ranks = fewest if chosen.world_size is None else values.count("--world-size", chosen.world_size)
    if ranks % fewest:
        raise ShardwrightError(
            f"--world-size {ranks} cannot be split into groups of {fewest} ranks that share a batch.",
            "Use a multiple of --context-parallel × --tensor-parallel.",
        )
    world = world_alone("auto", ranks)
    if options.device != "auto":
        try:
            world = replace(world, device=torch.device(options.device))
        except RuntimeError as error:
            raise ShardwrightError(f"--device {options.device} is not a device type of torch's.") from error
    if chosen.device_memory or world.device.type == "cpu" != options.device:
        world = replace(
            world, memory=int(values.positive("--device-memory", chosen.device_memory or _ASSUMED_GIB) * 2**30)
        )
    sizes = parse_batch(chosen.batch) if chosen.batch else None
    objects, examples = _objects_and_examples(chosen, sizes)
    given = Arguments(objects, "explain")
    if options.activation_checkpointing == "auto" and not examples:
        raise ShardwrightError("--activation-checkpointing=auto goes by the peak of a step.", "Add --batch.")
    plan = make_plan(given.surveys(options), given.optimizers, options, world, ENGINES, must_fit=False)
    plan = Explanation(_with_forecast(plan, given, examples) if examples else plan)
    if chosen.json:
        print(json.dumps(plan.to_dict(), indent=2))
    else:
        print(plan, end="\n\n")
        _print_engines(plan)
    return 0


def _objects_and_examples(chosen: argparse.Namespace, sizes: tuple[int, ...] | None) -> tuple[list[Any], list[Any]]:
    built = build(chosen.model)
    things = list(built) if isinstance(built, (tuple, list)) else [built]
    examples = [thing for thing in things if isinstance(thing, _EXAMPLES)]
    objects = [thing for thing in things if not isinstance(thing, _EXAMPLES)]
    if len(objects) == 1:
        with torch.device("meta"):
            objects = [apply_model_flags(objects[0], chosen)]
    else:
        refuse_model_flags(chosen)
    if sizes and examples:
        if len(sizes) > 1 or batch_size_of(examples[0]) is None:
            raise ShardwrightError(
                f"{chosen.model} returns an example, of which --batch can only change the first dimension.",
                "Give one number, or leave --batch out.",
            )
        return objects, [resized(examples[0], sizes[0])]
    models = [thing for thing in objects if isinstance(thing, nn.Module)]
    return objects, batches_for(models[0], sizes) if sizes and models else examples


def _with_forecast(plan: Plan, given: Arguments, examples: list[Any]) -> Plan:
    """Takes the first example that the model runs on."""
    errors = []
    for example in examples:
        try:
            result = forecast(plan, given.optimizers, Example(example), on_paper=True)
        except ShardwrightError as error:
            errors.append(error)
            continue
        if result.forecast and leaves_out_images(given.models[0], example):
            estimates = (*result.forecast.estimates, "the batch is text alone, so no image is counted")
            result.forecast = replace(result.forecast, estimates=estimates)
        return result
    cause = str(errors[0]).split("\n  ")[0]
    raise ShardwrightError(
        cause, "For a batch of your own, name a function that returns the model and the batch, as file.py:function."
    ) from errors[0]


def _print_engines(plan: Plan) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    capacity, told = plan.capacity or 1, plan.forecast
    columns = ("weights", "gradients", "optimizer", *(("activations", "buffers", "peak") if told else ("total",)))
    table = Table("", "engine", *columns, f"of {size_text(capacity)}", *(["largest batch"] if told else []), box=None)
    for label, memory in plan.alternatives.items():
        if isinstance(memory, str):
            continue
        sizes = [memory.weights, memory.gradients, memory.optimizer, memory.total]
        if peak := memory.at_peak:
            sizes = [
                memory.weights,
                peak.gradients,
                memory.optimizer,
                peak.activations,
                peak.buffers + peak.step,
                memory.peak,
            ]
        share = sizes[-1] / capacity
        filled = min(max(round(share * _BAR), 1), _BAR)
        bar = Text(f"{'█' * filled}{'░' * (_BAR - filled)} {share:.0%}", "red" if share > 1 else "green")
        largest = [str(told.largest_batches.get(label, "?") or "none")] if told else []
        table.add_row("→" if label == plan.capabilities.label else "", label, *map(size_text, sizes), bar, *largest)
    console = Console()
    console.width = max(console.width, 140 if told else 110)
    console.print(table)
    for label, why in plan.alternatives.items():
        if isinstance(why, str):
            print(f"   {label} cannot: {why}")
