"""Puts finished files into a folder, which at every moment opens with the old weights, the new ones, or not at all.

The old weights leave first and the new ones come last, with the configs and the index in between. While only some
shards are there, so is an index that names the missing ones. Files of other names are left alone.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwright.checkpoint import drafts
from shardwright.checkpoint.folder import sync

_WEIGHTS = re.compile(r"(?P<stem>.+?)(-\d{5}-of-\d{5})?\.(?P<kind>safetensors|bin)")
_INDEX = re.compile(r"(?P<stem>.+)\.(?P<kind>safetensors|bin)\.index(?P<variant>\.[^.]+)?\.json")


class Replacement:
    """One writer's drafts in a folder."""

    def __init__(self, folder: Path, by_name: bool) -> None:
        self.folder, self.by_name, self.owner = folder, by_name, drafts.new_owner()
        self.files: dict[Path, Path] = {}  # the draft of each file to come
        self.drafts: list[Path] = []

    def draft(self, name: str) -> Path:
        """Returns the path at which to write the file of this name."""
        self.files[self.folder / name] = draft = self._scratch(name)
        return draft

    @contextmanager
    def draft_folder(self) -> Iterator[Path]:
        """Yields an empty folder. The files that are written there inside the block become drafts."""
        stage = self._scratch("files")
        stage.mkdir()
        yield stage
        self.files |= {self.folder / file.relative_to(stage): file for file in stage.rglob("*") if not file.is_dir()}

    def _scratch(self, name: str) -> Path:
        self.drafts.append(self.folder / drafts.name_for(name, self.owner))
        return self.drafts[-1]

    def begin(self) -> None:
        """Raises before any data is written if the file system cannot rename, and clears what killed writers left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        drafts.remove_abandoned(self.folder, now=drafts.create(self._scratch("begun")))

    def commit(self) -> None:
        if not all(draft.exists() for draft in self.files.values()):
            raise FileNotFoundError("another job took this export for dead, and cleared it")
        for file, draft in self.files.items():
            with draft.open("r+b") as opened:
                os.fsync(opened.fileno())  # which is when some file systems report a full disk
            file.parent.mkdir(parents=True, exist_ok=True)
            if file.is_dir():
                raise IsADirectoryError(f"{file} is a folder")
        with drafts.turn(self.folder, self.owner), drafts.renaming():
            self._swap()
        sync(*{file.parent for file in self.files})

    def _swap(self) -> None:
        weights = [file for file in self.files if _WEIGHTS.fullmatch(file.name)]
        others = [file for file, draft in self.files.items() if file not in weights and not _is_same(file, draft)]
        families = set() if self.by_name else set(map(_family, weights))
        old = [file for folder in {f.parent for f in weights} for file in folder.iterdir() if _family(file) in families]
        old = [file for file in old if not file.is_dir() and (file in weights or file not in self.files)]
        if len(weights) == 1 and not others and set(old) <= set(weights):
            os.replace(self.files[weights[0]], weights[0])  # one rename, so the folder opens throughout
            return
        backups = {file: self._scratch(f"old-{n}") for n, file in enumerate([*old, *filter(Path.exists, others)])}
        for file in backups.keys() - set(old):  # these are replaced and not moved, so that a kill cannot lose one
            shutil.copy2(file, backups[file])
        moves = [(file, backups[file]) for file in sorted(old, key=lambda file: bool(_INDEX.fullmatch(file.name)))]
        moves += [(self.files[file], file) for file in (*others, *weights)]
        done: list[tuple[Path, Path]] = []
        try:
            for source, target in moves:
                os.replace(source, target)
                done.append((source, target))
        except BaseException:
            with suppress(OSError):
                for source, target in reversed(done):
                    if target in others and target in backups:
                        os.replace(backups[target], target)
                    else:
                        os.replace(target, source)
            raise

    def clear(self) -> None:
        for draft in self.drafts:
            drafts.remove(draft)


@contextmanager
def replacing(folder: Path, by_name: bool = False) -> Iterator[Replacement]:
    """Commits the drafts that the block has written. If it fails, the folder stays as it was.

    The same weights in another number of shards are removed, as they would be read instead, unless `by_name`.
    """
    replacement = Replacement(folder, by_name)
    try:
        replacement.begin()
        yield replacement
        replacement.commit()
    finally:
        replacement.clear()


def _is_same(file: Path, draft: Path) -> bool:
    return file.is_file() and file.read_bytes() == draft.read_bytes()


def _family(file: Path) -> tuple[Path, str, str] | None:
    """Equal for the files that hold or list the same weights, in any number of shards."""
    if index := _INDEX.fullmatch(file.name):
        return file.parent, index["stem"] + (index["variant"] or ""), index["kind"]
    weights = _WEIGHTS.fullmatch(file.name)
    return (file.parent, weights["stem"], weights["kind"]) if weights else None
