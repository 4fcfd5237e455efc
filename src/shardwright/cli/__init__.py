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
        parser = parser_for(command)
        ours, theirs = _split_at_script(parser, rest)
        chosen = parser.parse_args(ours, argparse.Namespace(script_arguments=theirs))
        return importlib.import_module(f"{__name__}.{command}").run(chosen)
    except ShardwrightError as error:
        print(f"shardwright: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _split_at_script(parser: argparse.ArgumentParser, words: list[str]) -> tuple[list[str], list[str]]:
    """What follows the script is the script's. argparse would drop a `--` from it."""
    if not parser.get_default("takes_script"):
        return words, []
    words, index = (parser.get_default("rewrite") or list)(words), 0
    while index < len(words) and words[index].startswith("-"):
        action = parser._option_string_actions.get(words[index])
        index += 1 + (action is not None and action.nargs != 0)
    ours, theirs = words[: index + 1], words[index + 1 :]
    if parser.get_default("flags_after_script"):  # until a word that is not ours
        while theirs and (action := parser._option_string_actions.get(theirs[0].partition("=")[0])):
            count = 1 + (action.nargs != 0 and "=" not in theirs[0])
            ours, theirs = ours + theirs[:count], theirs[count:]
        theirs = theirs[theirs[:1] == ["--"] :]
    return ours, theirs
