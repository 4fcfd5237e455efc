"""The `shardwright` command. Each subcommand is a module with `add_arguments` and `run`, imported only if chosen."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from shardwright import __version__
from shardwright.errors import ShardwrightError, suggest

COMMANDS = {
    "launch": "Run a script on several ranks.",
    "check": "Test that a script gives the same weights on every engine as in one process.",
    "explain": "Show what prepare() would do to a model, and the memory that each engine needs.",
    "export": "Write a checkpoint's weights as safetensors.",
    "doctor": "Find out why training does not start.",
}


def parser_for(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"shardwright {command}", description=COMMANDS[command], allow_abbrev=False)
    importlib.import_module(f"{__name__}.{command}").add_arguments(parser)
    return parser


def parse(command: str, words: list[str]) -> argparse.Namespace:
    """Reads a subcommand's words. One that needs more than `parse_args` sets a function as the default `parse`."""
    parser = parser_for(command)
    if own := parser.get_default("parse"):
        return own(parser, words)
    return parser.parse_args(words)


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        lines = [f"  {name:<9}{text}" for name, text in COMMANDS.items()]
        usage = "\n".join(["usage: shardwright COMMAND [--help]", "", *lines])
        print(f"shardwright {__version__}" if command == "--version" else usage)
        return 0
    try:
        if command not in COMMANDS:
            raise ShardwrightError(f"there is no command {command!r}.", suggest(command, COMMANDS))
        chosen = parse(command, rest)
        return importlib.import_module(f"{__name__}.{command}").run(chosen)
    except ShardwrightError as error:
        print(f"shardwright: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
