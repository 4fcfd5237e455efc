"""What the readers of other libraries' settings have in common."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwright.distributed.world import world_rank
from shardwright.errors import listing
from shardwright.log import warn
from shardwright.options import values
from shardwright.options.document import Entry, require_known

_reported: set[str] = set()


@dataclass
class Reading:
    """Collects what a config says. Each key becomes an option, is listed as idle (without effect), or is refused."""

    folder: Path = Path()  # of the file, for the files that it names
    options: dict[str, Any] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)
    launch: dict[str, Any] = field(default_factory=dict)  # flags of `shardwright launch`

    def sort(
        self, section: Mapping[str, Entry], used: Collection[str], idle: Collection[str], refused: Collection[str] = ()
    ) -> dict[str, Entry]:
        """Returns the `used` entries that have a value. A `refused` key passes only while it is switched off."""
        require_known(section, {*used, *idle, *refused})
        for key, entry in section.items():
            if key in refused and not entry.off:
                raise entry.error(
                    f"shardwright does not support {entry.name}, and ignoring it would change the results.",
                    "Remove it.",
                )
            if key not in used:
                self.idle.append(entry.name)
        return {key: entry for key, entry in section.items() if key in used and not entry.unset}

    def read_step_options(self, given: Mapping[str, Entry]) -> None:
        if entry := given.get("gradient_accumulation_steps"):
            self.options["accumulate"] = entry.checked(values.count)
        if (entry := given.get("gradient_clipping")) and entry.checked(values.number):
            self.options["max_grad_norm"] = entry.checked(values.positive)

    def report(self, source: object) -> None:
        if self.idle:
            warn_once(f"in {source}, these have no effect here: {listing(dict.fromkeys(self.idle), 100)}.")


def warn_once(message: str) -> None:
    """Warns on the main rank, once, although options are resolved at every call."""
    if message not in _reported and world_rank() == 0:
        _reported.add(message)
        warn(message)


def is_on(entry: Entry | None) -> bool:
    return entry is not None and not entry.unset and entry.checked(values.flag)
