"""Which checkpoints beside a new one are earlier members of its series, and so may be removed by `keep=`.

Names are *alike* if they differ only in their numbers. A *counter* is a number that the name labels as one, as in
`step-100`. A run's *lineage* in a folder is the checkpoints that its models were saved to or resumed from.
"""

import re
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.checkpoint import folder

_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_COUNTER = re.compile(r"(?<![a-z])(step|iter|iteration|epoch)[-_=. ]?$", re.IGNORECASE)
_LAST_COUNTER = re.compile(r"(?<![a-z])(checkpoint|ckpt)[-_=. ]?$", re.IGNORECASE)  # not in `ckpt-7b-step-5`

Lineage = dict[str, int]  # name → the manifest's `saved`, oldest first


class Name:
    def __init__(self, name: str) -> None:
        parts = _NUMBER.split(name)
        self.texts, self.numbers = parts[::2], parts[1::2]
        self.counters = [place for place, text in enumerate(self.texts[:-1]) if _COUNTER.search(text)]
        if self.numbers and _LAST_COUNTER.search(self.texts[-2]) and not self.texts[-1][:1].isalpha():
            self.counters.append(len(self.numbers) - 1)
        self.count = [float(self.numbers[place]) for place in self.counters]

    def is_like(self, name: str) -> bool:
        return bool(self.numbers) and _NUMBER.split(name)[::2] == self.texts

    def changes_from(self, other: "Name") -> set[int]:
        return {place for place, number in enumerate(self.numbers) if number != other.numbers[place]}

    def follows(self, other: "Name", varying: set[int]) -> bool:
        """Returns whether this name is further on than one alike, which may also differ at the places `varying`."""
        if self.counters and other.count >= self.count:
            return False
        return self.changes_from(other) <= {*self.counters, *varying}


@dataclass
class Run:
    """What this process has seen of one set of models. Only the main rank keeps it."""

    lineages: dict[Path, Lineage] = field(default_factory=dict)

    def lineage_for(self, path: Path) -> Lineage:
        """Returns what a save to the path records. Of removed checkpoints, two stay to show which numbers vary."""
        lineage = self.lineages.get(path.parent, {})
        new = Name(path.name)
        removed = [name for name in lineage if new.is_like(name) and not folder.saved_at(path.parent / name)]
        forgotten = {*removed[:-2], path.name}
        return {name: saved for name, saved in lineage.items() if name not in forgotten}

    def add(self, path: Path, lineage: Lineage) -> None:
        self.lineages[path.parent] = {**lineage, path.name: folder.saved_at(path)}


_runs: "weakref.WeakKeyDictionary[nn.Module, Run]" = weakref.WeakKeyDictionary()
_NO_MODEL = nn.Module()  # stands for the process, in a call without a model


def run_of(models: list[nn.Module]) -> Run:
    """Returns the run that these models share, or a new one if any of them is new, as in a sweep in one process."""
    first, *others = (_runs.get(model) for model in _keys(models))
    if first is None or any(other is not first for other in others):
        return _start_run(models)
    return first


def note_resumed(models: list[nn.Module], path: Path, content: dict[str, Any]) -> None:
    """Notes that the models now continue the run that wrote this checkpoint, and no other."""
    lineage = content.get("lineage")
    _start_run(models).add(path, lineage if isinstance(lineage, dict) else {})


def _start_run(models: list[nn.Module]) -> Run:
    run = Run()
    for model in _keys(models):
        _runs[model] = run
    return run


def _keys(models: list[nn.Module]) -> list[nn.Module]:
    inner = [model.module if isinstance(model, DistributedDataParallel) else model for model in models]
    return [model for model in inner if model is not None] or [_NO_MODEL]


def siblings(path: Path) -> list[Path]:
    """Returns the folders beside the path whose names are like its own, finished or not."""
    new = Name(path.name)
    try:
        alike = [other for other in path.parent.iterdir() if other != path and new.is_like(other.name)]
        return [other for other in alike if other.is_dir() and not other.is_symlink()]
    except OSError:
        return []


def prune(path: Path, keep: int, lineage: Lineage) -> None:
    """Leaves the checkpoint at the path and the `keep - 1` members of its series that were saved last."""
    new = Name(path.name)
    varying = _varying(new, [Name(name) for name in lineage if new.is_like(name)])
    members = {}
    for other in siblings(path):
        old, saved = Name(other.name), folder.saved_at(other)
        named = bool(new.counters) and new.follows(old, set())
        observed = lineage.get(other.name) == saved and new.follows(old, varying)
        if (named or observed) and folder.is_ours(other):
            members[other] = saved
        elif named and not saved:  # what a job left that was killed while it pruned
            folder.remove_unused(other)
    for other in sorted(members, key=members.__getitem__, reverse=True)[keep - 1 :]:
        folder.remove(other)


def _varying(new: Name, earlier: list[Name]) -> set[int]:
    """Returns the places of numbers that change with every save, as a loss does.

    One change shows nothing, unless the name has no other number: a seed changes once, where a run branches off.
    """
    if len(new.numbers) == 1:
        return {0}
    if len(earlier) < 2:
        return set()
    return new.changes_from(earlier[-1]) & earlier[-1].changes_from(earlier[-2])
