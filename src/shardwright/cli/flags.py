"""The options of `prepare` as command-line flags."""

import argparse
from typing import Any

from shardwright.options import Options
from shardwright.options.schema import NAMES, checked


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group, defaults = parser.add_argument_group("options of prepare()"), Options()
    for name in NAMES:
        is_switch = isinstance(getattr(defaults, name), bool)
        settings: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if is_switch else {}
        group.add_argument(f"--{name.replace('_', '-')}", **settings)


def given_options(chosen: argparse.Namespace) -> dict[str, str]:
    """As text, once it is known to be valid."""
    given = {name: str(value) for name in NAMES if (value := getattr(chosen, name, None)) is not None}
    for name, text in given.items():
        checked(name, text)
    return given
