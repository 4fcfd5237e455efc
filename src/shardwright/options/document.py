"""Reads a YAML or JSON file, however an editor saved it, into keys that know their line. Values stay text."""

import codecs
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from shardwright.errors import ShardwrightError, suggest
from shardwright.options import values

MAX_BYTES, MAX_ALIASES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 32, 16, 10_000
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_PLAIN_TAGS = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|map|seq|merge|timestamp|value)")
_TYPOGRAPHY = str.maketrans({"\u00a0": " ", "\u201c": '"', "\u201d": '"', "\u200b": None, "\ufeff": None})
_AS_CP1252 = "shardwright.cp1252"


def _as_cp1252(error: Any) -> tuple[str, int]:
    """The `errors=` handler: from its first invalid byte on, a file reads as older Windows editors save it."""
    return error.object[error.start :].decode("cp1252", "replace"), len(error.object)


codecs.register_error(_AS_CP1252, _as_cp1252)


@dataclass
class Entry:
    """One key of a config file, with its value and the place to name in an error."""

    name: str  # as it was written
    value: Any  # text, None, a list, or a dict of entries by their lower-case names
    where: str  # the file and the line

    @property
    def text(self) -> str:
        return str(self.value).strip().lower()

    @property
    def unset(self) -> bool:
        return self.value is None or self.text in ("", "auto", "none", "null")

    @property
    def off(self) -> bool:
        if isinstance(self.value, dict):
            return self.value["enabled"].off if "enabled" in self.value else all(e.off for e in self.value.values())
        return self.unset or self.text in ("false", "no", "off", "0", "0.0", "[]")

    @property
    def section(self) -> dict[str, "Entry"]:
        if self.value is not None and not isinstance(self.value, dict):
            raise self.error(f"{self.name} must hold `key: value` pairs.")
        return self.value or {}

    @property
    def plain(self) -> Any:
        return (
            {entry.name: entry.plain for entry in self.value.values()} if isinstance(self.value, dict) else self.value
        )

    def checked(self, check: values.Check) -> Any:
        with self.naming_the_line():
            return check(self.name, self.plain)

    def error(self, problem: str, *fix: str) -> ShardwrightError:
        return ShardwrightError(f"{self.where}: {problem}", *fix)

    @contextmanager
    def naming_the_line(self) -> Iterator[None]:
        """Puts this key's file and line in front of a refusal that the block raises."""
        try:
            yield
        except ShardwrightError as error:
            raise self.error(str(error)) from None


def require_known(section: Mapping[str, Entry], known: Collection[str]) -> None:
    for key, entry in section.items():
        if key not in known:
            raise entry.error(f"there is no key {entry.name!r}.", suggest(key, sorted(known)))


def entries_of(mapping: Mapping[str, Any], where: str) -> dict[str, Entry]:
    """Returns the entries of settings that come as a dict, and not from a file."""
    return {
        str(key).lower(): Entry(key, entries_of(value, where) if isinstance(value, Mapping) else value, where)
        for key, value in mapping.items()
    }


def read_document(path: Path) -> dict[str, Entry]:
    text = _read_text(path)
    if text.lstrip().startswith(("{", "//", "/*")):  # JSON is YAML, but for tabs and the comments that people add
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text).replace("\t", " ")
    text = re.sub(r"(?m)^\t+", lambda found: "    " * len(found[0]), text)
    try:
        _require_small(yaml.parse(text, yaml.SafeLoader), path)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(filter(None, (getattr(error, "context", ""), getattr(error, "problem", str(error)))))
        raise ShardwrightError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: this is not valid YAML or JSON ({problem}).",
            "Check the quotes, the brackets and the indentation.",
        ) from None
    if root is None:
        raise ShardwrightError(
            f"the config file {path} holds no settings.", "Check that it was saved, or leave it out."
        )
    return Entry("the file", _converter(path)(root, 0), f"{path}, line 1").section


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ShardwrightError(
            f"the config file {path} cannot be read ({error.strerror}).", "Check the path."
        ) from None
    if len(data) > MAX_BYTES:
        raise ShardwrightError(
            f"{path} is larger than a config file may be ({MAX_BYTES // 1024} KiB).", "Check the path."
        )
    text = data.decode(json.detect_encoding(data), errors=_AS_CP1252)
    return re.sub(r"\r+\n?", "\n", text).translate(_TYPOGRAPHY).rstrip("\x1a\x00")


def _require_small(events: Iterator[yaml.Event], path: Path) -> None:
    aliases = depth = 0
    for count, event in enumerate(events):
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if aliases > MAX_ALIASES or depth > MAX_DEPTH or count > MAX_VALUES:
            raise _too_complex(path)


def _too_complex(path: Path) -> ShardwrightError:
    return ShardwrightError(
        f"{path} is over a config file's limit of {MAX_ALIASES} aliases, {MAX_DEPTH} levels or {MAX_VALUES} values.",
        "Write the settings out plainly.",
    )


def _converter(path: Path) -> Callable[[Any, int], Any]:
    count = 0

    def convert(node: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:  # a few aliases can stand for billions of values
            raise _too_complex(path)
        if not _PLAIN_TAGS.fullmatch(node.tag):
            raise ShardwrightError(
                f"{path}, line {node.start_mark.line + 1}: the tag {node.tag} is not allowed.", "Remove it."
            )
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            name = str(convert(key, depth + 1)).strip()
            entry = Entry(name, convert(value, depth + 1), f"{path}, line {key.start_mark.line + 1}")
            normal = name if depth and "." in name else name.lower().replace("-", "_").replace(" ", "_")
            if name == "<<":
                merged |= entry.section
            elif normal in own and own[normal].plain != entry.plain:
                raise entry.error(f"{name} is given twice, with different values.", "Remove one.")
            else:
                own[normal] = entry
        return merged | own

    return convert
