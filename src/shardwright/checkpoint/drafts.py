"""Drafts: files of unfinished work, named after the process that writes them.

The name lets any job tell a killed writer's draft from a live one's. No file lock is used, since shared file systems
may lack them or keep them to one node, and forked loader workers would hold them after their parent died.
"""

import errno
import hashlib
import os
import random
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SILENCE = 3600.0  # seconds without a write, after which a writer on another machine counts as dead
_TURN = 60.0  # the same for a turn, which lasts a few renames
_NAME = re.compile(r"\..+\.(?P<owner>(?P<machine>[0-9a-f]{12})-(?P<pid>\d{1,9})-(?P<start>\d+)-[0-9a-f]{8})\.draft")
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EINVAL}


class CannotRename(OSError):
    """The file system lacks what a commit needs, as object stores that are mounted as folders do."""


def new_owner() -> str:
    """Names one piece of work by this process."""
    return f"{_machine()}-{os.getpid()}-{_start_of(os.getpid()) or 0}-{secrets.token_hex(4)}"


def name_for(file: str, owner: str) -> str:
    return f".{file}.{owner}.draft"


def create(draft: Path) -> float:
    """Makes an empty draft, and returns the file system's time.

    It is reopened and renamed on the way, as its commit will do, so a file system that cannot fails before any data.
    """
    first = draft.with_name(name_for("new", _parse(draft)["owner"]))
    first.touch()
    try:
        with renaming():
            first.open("r+").close()
            os.rename(first, draft)
    except OSError:
        with suppress(OSError):
            first.unlink()
        raise
    return draft.stat().st_mtime


@contextmanager
def renaming() -> Iterator[None]:
    """Raises `CannotRename` for an error which says that the file system does not do this at all."""
    try:
        yield
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise CannotRename(f"its file system cannot rename or rewrite a file ({error.strerror})") from error
        raise


def listed(folder: Path) -> list[Path]:
    """The drafts in the folder, whoever owns them."""
    try:
        return [file for file in folder.iterdir() if _NAME.fullmatch(file.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_abandoned(draft: Path, work: Iterable[Path], now: float, silence: float = SILENCE) -> bool:
    """Whether the draft's owner has died. A process that cannot be seen from here is judged by its files, `work`.

    `now` is the time of a file just written, since this machine's clock may differ from the file system's.
    """
    name = _parse(draft)
    if name["machine"] == _machine() and name["start"] != "0":
        pid = int(name["pid"])
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
        except PermissionError:  # another user's process, which /proc may hide
            pass
        if (start := _start_of(pid)) is not None:
            return start != int(name["start"])
    try:
        return all(now - file.stat().st_mtime > silence for file in (draft, *work))
    except OSError:  # somebody is renaming or removing them
        return False


def remove_abandoned(folder: Path, now: float) -> None:
    """Removes the drafts of dead owners. An owner that has lately written any of its drafts keeps them all."""
    work: dict[str, list[Path]] = {}
    for draft in listed(folder):
        work.setdefault(_parse(draft)["owner"], []).append(draft)
    for files in work.values():
        with suppress(OSError):  # its owner is removing a folder
            if is_abandoned(files[0], [*files, *(inner for file in files for inner in file.rglob("*"))], now):
                for file in files:
                    remove(file)


def remove(draft: Path) -> None:
    """Removes a draft, which may be a folder. It raises nothing, since that would hide why the work failed."""
    with suppress(OSError):
        if draft.is_dir() and not draft.is_symlink():
            shutil.rmtree(draft)
        else:
            draft.unlink()


@contextmanager
def turn(folder: Path, owner: str) -> Iterator[None]:
    """Runs the block while no other owner does. Each announces itself before it looks, so two never both go on."""
    mine, deadline = folder / name_for("turn", owner), time.monotonic() + 2 * _TURN
    try:
        while True:
            mine.touch()
            now = mine.stat().st_mtime
            others = [draft for draft in listed(folder) if draft != mine and draft.name.startswith(".turn.")]
            if all(is_abandoned(other, (), now, _TURN) for other in others):
                break
            mine.unlink()
            if time.monotonic() > deadline:
                raise TimeoutError(f"another job, which made {others[0].name}, is writing there and does not finish")
            time.sleep(random.SystemRandom().uniform(0.005, 0.05))  # the script's own generator stays as it is
        yield
    finally:
        mine.unlink(missing_ok=True)


def _parse(draft: Path) -> re.Match[str]:
    name = _NAME.fullmatch(draft.name)
    assert name, draft
    return name


def _machine() -> str:
    """Equal for two processes only if a process id means the same to both, which it does not across containers."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.blake2b(repr(facts).encode(), digest_size=6).hexdigest()


def _start_of(pid: int) -> int | None:
    """When the process started, which tells it from a later one with its id: -1 for a zombie, None if unknown."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return -1 if fields[0] == b"Z" else int(fields[19])
