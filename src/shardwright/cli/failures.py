"""Works out which failure ended a job, from the ranks' exit statuses and the notes that `rank.py` leaves."""

import json
import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TypedDict

_ECHO = re.compile(
    r"Connection (closed|reset)|Broken pipe|Timed out waiting \d+ms|NCCL"
    r"|did not arrive at|a rank left|rank \d+ (failed in|left)"
)


class Evidence(IntEnum):
    """How well a node's report explains the end of the job, from best to worst."""

    CAUSE = 0  # a rank's own error or death
    STALL = 1  # a waiting rank's account of the one that it waited for
    ECHO = 2  # a broken connection or a wait that ran out, which another failure may have caused
    NONE = 3


@dataclass(frozen=True)
class Report:
    """How one attempt ended on one node, or on all of them."""

    status: int = 0
    account: str = ""
    evidence: int = Evidence.NONE
    final: bool = False  # no restart may follow
    preempted: bool = False  # the work is unfinished, even if every rank exited with 0


class _Note(TypedDict):
    rank: int
    time: float
    text: str
    stall: str


def combine(reports: Iterable[Report]) -> Report:
    """Returns the job's report from those of its nodes."""
    reports = list(reports)
    best = min(reports, key=lambda report: (report.status == 0, report.evidence))
    return Report(
        status=best.status,
        account=best.account,
        evidence=best.evidence,
        final=any(report.final for report in reports),
        preempted=any(report.preempted for report in reports),
    )


def first_failure(statuses: dict[int, int], folder: Path, closed_at: float) -> Report:
    """Returns one node's report.

    `statuses` has the ranks that failed before `closed_at`, when the agent began to end the others.
    """
    notes = _notes(folder, "failure-*")
    own = [n for n in notes if not n["stall"] and not _ECHO.search(n["text"].strip().rpartition("\n  File ")[2])]
    # A later account only describes the agent's own signals, or a death that it has seen itself.
    stalls = [n for n in (*notes, *_notes(folder, "stall-*")) if n["stall"] and n["time"] < closed_at]
    failed_early = any(note["time"] < closed_at for note in own)
    silent = [rank for rank in statuses if all(note["rank"] != rank for note in notes)]
    if stalls and not failed_early:
        return Report(status=1, account=stalls[0]["stall"], evidence=Evidence.STALL)
    if own or (notes and not silent):
        note = (own or notes)[0]
        return Report(
            status=max(statuses.get(note["rank"], 1), 1),
            account=f"rank {note['rank']} failed first:\n{note['text'].rstrip()}",
            evidence=Evidence.CAUSE if failed_early or silent else Evidence.ECHO,
        )
    if silent:
        return _death(silent[0], statuses[silent[0]])
    return Report(status=1, account="another node ended the job. See its log.")


def _notes(folder: Path, pattern: str) -> list[_Note]:
    return sorted((json.loads(file.read_text()) for file in folder.glob(pattern)), key=lambda note: note["time"])


def _death(rank: int, status: int) -> Report:
    if status > 0:
        return Report(status, f"rank {rank} ended first, with exit status {status}.", Evidence.CAUSE)
    name = {number.value: number.name for number in signal.Signals}.get(-status, f"signal {-status}")
    account = f"rank {rank} was killed by {name}."
    if name == "SIGKILL":
        account += " That is often the kernel, when the host runs out of memory."
    # NCCL aborts a rank whose peer has died.
    return Report(128 - status, account, Evidence.ECHO if name == "SIGABRT" else Evidence.CAUSE)
