"""The arguments that subcommands share: the options of `prepare` as flags, and a script with its own arguments."""

import argparse
from typing import Any

from shardwright.options import Options
from shardwright.options.schema import NAMES, checked


class _Script(argparse.Action):
    def __call__(self, parser: Any, chosen: argparse.Namespace, words: Any, option_string: Any = None) -> None:
        chosen.script, *chosen.script_arguments = words[1:] if words[0] == "--" else words


def add_script(parser: argparse.ArgumentParser, help: str) -> None:
    """Adds `script` and `script_arguments`. They are one argument, since argparse would drop a `--` between two."""
    parser.add_argument("script", nargs=argparse.PARSER, action=_Script, help=help)


def add_drop_in(parser: argparse.ArgumentParser) -> None:
    text = "make accelerate.Accelerator and transformers.Trainer ours, with no edit to the script"
    parser.add_argument("--drop-in", action="store_true", help=text)


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group, defaults = parser.add_argument_group("options of prepare()"), Options()
    for name in NAMES:
        is_switch = isinstance(getattr(defaults, name), bool)
        settings: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if is_switch else {}
        group.add_argument(f"--{name.replace('_', '-')}", **settings)
    # A switch that took a value would take the script's name for it.
    group.add_argument(
        "--activation-checkpointing=auto", dest="activation_checkpointing", action="store_const", const="auto"
    )


def given_options(chosen: argparse.Namespace) -> dict[str, str]:
    """Returns the options that were given as flags, checked but still as text."""
    given = {name: str(value) for name in NAMES if (value := getattr(chosen, name, None)) is not None}
    for name, text in given.items():
        checked(name, text)
    return given
