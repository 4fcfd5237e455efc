"""A checkpoint's folder: its manifest, the data files that the manifest names, and its siblings.

Replacing the manifest is the one moment at which a checkpoint comes to exist. docs/checkpoints.md has the format.

A save makes a data folder with an empty draft of the manifest in it, and commits by renaming that draft. So a data
folder without a draft is either the current one or can never become it. Whoever clears a dead save's folder removes the
draft first: if the save was alive after all, its rename fails, and no manifest ever names files that are gone.
"""

import json
import os
import re
import secrets
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwright.checkpoint import drafts
from shardwright.errors import ShardwrightError
from shardwright.options import values

MANIFEST, FORMAT, VERSION = "shardwright.json", "shardwright checkpoint", 2
DATA_FOLDER, DATA_FILE = re.compile(r"data-[0-9a-f]{16}"), re.compile(r"rank-\d+\.safetensors")
_UNOWNED_DRAFT = "manifest.draft"  # earlier releases wrote it


def new_data_folder() -> str:
    return f"data-{secrets.token_hex(8)}"


def data_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def damaged(file: Path, how: str) -> ShardwrightError:
    return ShardwrightError(f"{file} {how}.", "Copy the checkpoint again, or name an earlier one.")


def absent(path: Path, fix: str) -> ShardwrightError:
    return ShardwrightError(f"there is no finished checkpoint at {path}, or directly inside it.", fix)


def absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.path.expanduser(values.path("path", path))))


def _compact(content: Any) -> str:
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def claim(data: Path) -> float:
    """Makes a save's data folder and its draft, and returns the file system's time."""
    draft = data / drafts.name_for("manifest", drafts.new_owner())
    for _ in range(20):
        with suppress(FileNotFoundError, FileExistsError):  # another job removed a folder while it was still empty
            return _create(draft)
    return _create(draft)


def _create(draft: Path) -> float:
    draft.parent.mkdir(parents=True, exist_ok=True)
    return drafts.create(draft)


def publish(path: Path, content: dict[str, Any]) -> None:
    """Makes the data files, which are on the disk, the checkpoint at `path`."""
    body, data = _compact(content), path / content["data"]
    # Later than its siblings, even if this node's clock is behind that of the one that wrote them.
    saved = max([time.time_ns(), *(saved_at(other) + 1 for other in _checkpoints_in(path.parent))])
    head = {"format": FORMAT, "version": VERSION, "saved": saved, "crc32": zlib.crc32(body.encode())}
    if (draft := next(iter(drafts.listed(data)), None)) is None:
        raise ShardwrightError("another job took this save for dead after an hour without a write, and cleared it")
    with draft.open("r+") as file:  # which never makes the draft again
        file.write(f'{json.dumps(head)[:-1]},\n"content": {body}}}\n')
        file.flush()
        os.fsync(file.fileno())
    sync(data, path)
    with drafts.renaming():  # some can, but not over a file or into another folder
        os.replace(draft, path / MANIFEST)
    sync(path, path.parent)


def sync(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):  # some network file systems cannot
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def read_manifest(path: Path) -> tuple[int, dict[str, Any]]:
    """Returns the format's version and the manifest's content."""
    file = path / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
        known, version = manifest["format"] == FORMAT, manifest["version"]
        if known and version > VERSION:
            raise ShardwrightError(
                f"{file} has format version {version}, and this shardwright reads up to {VERSION}.",
                "pip install --upgrade shardwright",
            )
        content = manifest["content"]
        intact = known and zlib.crc32(_compact(content).encode()) == manifest["crc32"]
        if intact and DATA_FOLDER.fullmatch(content["data"]):
            return version, content
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(file, f"cannot be read ({type(error).__name__}: {error})") from error
    raise damaged(file, "is corrupted: its checksum does not match")


def _checkpoints_in(folder: Path) -> list[Path]:
    try:
        return [child for child in folder.iterdir() if os.path.isfile(child / MANIFEST)]
    except OSError:
        return []


def saved_at(path: Path) -> int:
    """Returns when the checkpoint was saved, or 0 if there is none."""
    with suppress(OSError), (path / MANIFEST).open("rb") as file:
        found = re.search(rb'"saved": (\d+)', file.read(200))
        return int(found[1]) if found else os.fstat(file.fileno()).st_mtime_ns
    return 0


def find(path: Path) -> Path | None:
    """Returns the checkpoint at the path, or the newest one directly inside it."""
    if path.is_file():
        raise ShardwrightError(f"{path} is a file, and a checkpoint is a folder.", "To start from it, use weights=.")
    return path if (path / MANIFEST).is_file() else max(_checkpoints_in(path), key=saved_at, default=None)


def is_ours(path: Path) -> bool:
    with suppress(OSError), (path / MANIFEST).open("rb") as file:
        return FORMAT.encode() in file.read(200)
    return False


def remove(path: Path) -> None:
    """Removes the checkpoint. The user's files and the files of a save in progress stay, and so does their folder."""
    (path / MANIFEST).unlink(missing_ok=True)
    remove_unused(path)


def withdraw(data: Path) -> None:
    """Removes the files of a save that failed or died, unless it had committed."""
    with suppress(OSError):
        for draft in drafts.listed(data):
            draft.unlink(missing_ok=True)
    remove_unused(data.parent, only=data)


def remove_abandoned(path: Path, now: float) -> None:
    """Removes what killed saves have left at the path."""
    for data in _data_folders(path):
        with suppress(OSError):
            found = drafts.listed(data)
            if found and all(drafts.is_abandoned(draft, data.iterdir(), now) for draft in found):
                withdraw(data)


def remove_unused(path: Path, only: Path | None = None) -> None:
    """Removes the data folders that neither the manifest nor a save in progress needs, and the path if that was all."""
    unused = {}
    for data in _data_folders(path):
        with suppress(OSError):
            # In this order, since a save makes its draft before its files and commits by renaming it.
            files = list(data.iterdir())
            if only in (None, data) and not drafts.listed(data):
                unused[data] = files
    if not unused:
        return
    try:
        manifest = (path / MANIFEST).read_bytes()
    except FileNotFoundError:
        manifest = b""
    except OSError:
        return
    for data, files in unused.items():
        if data.name.encode() not in manifest:  # a search, since parsing a large job's manifest of format 1 takes long
            with suppress(OSError):
                for file in files:
                    if DATA_FILE.fullmatch(file.name) or file.name == _UNOWNED_DRAFT:
                        file.unlink(missing_ok=True)
                data.rmdir()
    with suppress(OSError):
        path.rmdir()


def _data_folders(path: Path) -> list[Path]:
    try:
        return [data for data in path.iterdir() if DATA_FOLDER.fullmatch(data.name) and not data.is_symlink()]
    except OSError:
        return []
