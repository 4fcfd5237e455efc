"""A checkpoint's folder: its manifest, the data files that the manifest names, and its siblings.

Replacing the manifest is the one moment at which a checkpoint comes to exist. docs/checkpoints.md has the format.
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

from shardwright.errors import ShardwrightError
from shardwright.options import values

MANIFEST, FORMAT, VERSION = "shardwright.json", "shardwright checkpoint", 1
DATA_FOLDER, DATA_FILE = re.compile(r"data-[0-9a-f]{16}"), re.compile(r"rank-\d+\.safetensors")
_DRAFT = "manifest.draft"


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


def publish(path: Path, content: dict[str, Any]) -> None:
    """Makes the data files, which are on the disk, the checkpoint at `path`."""
    body, data = _compact(content), path / content["data"]
    # Later than its siblings, even if this node's clock is behind that of the one that wrote them.
    saved = max([time.time_ns(), *(_saved_at(other) + 1 for other in _checkpoints_in(path.parent))])
    head = {"format": FORMAT, "version": VERSION, "saved": saved, "crc32": zlib.crc32(body.encode())}
    with (data / _DRAFT).open("w") as file:
        file.write(f'{json.dumps(head)[:-1]},\n"content": {body}}}\n')
        file.flush()
        os.fsync(file.fileno())
    sync(data, path)
    os.replace(data / _DRAFT, path / MANIFEST)
    sync(path, path.parent)


def sync(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):  # some network file systems cannot
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def read_manifest(path: Path) -> dict[str, Any]:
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
        whole = known and zlib.crc32(_compact(content).encode()) == manifest["crc32"]
        if whole and DATA_FOLDER.fullmatch(content["data"]):
            return content
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(file, f"cannot be read ({type(error).__name__}: {error})") from error
    raise damaged(file, "is corrupted: its checksum does not match")


def _checkpoints_in(folder: Path) -> list[Path]:
    try:
        return [child for child in folder.iterdir() if os.path.isfile(child / MANIFEST)]
    except OSError:
        return []


def _saved_at(path: Path) -> int:
    with suppress(OSError), (path / MANIFEST).open("rb") as file:
        found = re.search(rb'"saved": (\d+)', file.read(200))
        return int(found[1]) if found else os.fstat(file.fileno()).st_mtime_ns
    return 0


def find(path: Path) -> Path | None:
    """The checkpoint at the path, or the newest one directly inside it."""
    if path.is_file():
        raise ShardwrightError(f"{path} is a file, and a checkpoint is a folder.", "To start from it, use weights=.")
    return path if (path / MANIFEST).is_file() else max(_checkpoints_in(path), key=_saved_at, default=None)


def remove_data(path: Path, only: str | None = None, but: str | None = None) -> None:
    """Removes data files of ours, and the folders that this leaves empty."""
    with suppress(OSError):
        for data in list(path.iterdir()):
            if DATA_FOLDER.fullmatch(data.name) and data.name != but and only in (None, data.name):
                with suppress(OSError):
                    for file in [] if data.is_symlink() else list(data.iterdir()):
                        if DATA_FILE.fullmatch(file.name) or file.name == _DRAFT:
                            file.unlink()
                    data.rmdir()


def prune(path: Path, keep: int) -> None:
    """Of a numbered series such as `step-100`, only its members count, so that a `best` beside them stays."""
    series = re.compile(
        r"\d+".join(map(re.escape, re.split(r"\d+", path.name))) if re.search(r"\d", path.name) else ".*"
    )
    others = [other for other in _checkpoints_in(path.parent) if other != path and series.fullmatch(other.name)]
    ours = [other for other in others if not other.is_symlink() and _is_ours(other)]
    for old in sorted(ours, key=_saved_at, reverse=True)[keep - 1 :]:
        (old / MANIFEST).unlink()
        remove_data(old)
        with suppress(OSError):  # the user's own files are in it
            old.rmdir()


def _is_ours(path: Path) -> bool:
    with (path / MANIFEST).open("rb") as file:
        return FORMAT.encode() in file.read(200)
