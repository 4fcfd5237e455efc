"""Runs a program on ranks, judges it against the oracle, and shrinks one that fails."""

import contextlib
import io
import math
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import shardwright as sw
from harness import run_on_ranks
from programs.oracle import Oracle
from programs.script import Script

TOLERANCE = 1e-5


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "equal", "refused" or "failed"
    reason: str = ""  # one line
    details: str = ""


def run_half(job, program, stop_at=None, resume_from=None):
    """Runs on each rank: up to the save, which returns the steps taken, or to the end, which returns the result."""
    try:
        script = Script(job, program, seed=job.rank if resume_from is None else 100 + job.rank)
        if resume_from is not None:
            script.resume(job.folder / "checkpoint", resume_from)
        script.train(stop_at)
        if stop_at is None:
            return script.result()
        steps = script.steps
        script.save(job.folder / "checkpoint")
        return steps
    except Exception as error:
        kind = "refused" if isinstance(error, sw.ShardwrightError) else "raised"
        (job.folder / f"{kind}-{job.rank}").write_text(traceback.format_exception_only(error)[0].partition("\n")[0])
        raise  # the harness then replaces the ranks, which may be in the middle of a collective


def judge(program, timeout=60):
    oracle = Oracle(program).run()
    device = "sim" if "sim" in program.habits else "cpu"
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()) as output:
        folder, half, steps = Path(name), 0, None

        def run(**arguments):
            where = program.ranks[half], program.engines[half], device, folder
            return run_on_ranks(run_half, *where, timeout=timeout, program=program, **arguments)

        try:
            if oracle.saved_at is not None:
                steps = run(stop_at=oracle.saved_at)[0]
                half = 1
            results = run(resume_from=steps)
        except pytest.fail.Exception as failure:
            return judge_error(program, program.engines[half], folder, f"{failure}\n{output.getvalue()}")
    return compare(results, oracle.result())


def judge_error(program, engine, folder, details):
    raised, refused = (
        [path.read_text() for path in sorted(folder.glob(f"{kind}-*"))] for kind in ("raised", "refused")
    )
    if raised or not refused:
        return Outcome("failed", raised[0] if raised else details.partition("\n")[0], details)
    if not program.may_be_refused(engine):
        return Outcome("failed", f"no habit allows this refusal on {engine}: {refused[0]}", details)
    return Outcome("refused", refused[0], details)


def compare(results, expected):
    for rank, result in enumerate(results):
        for name, value in expected.items():
            if difference := (tensor_difference if isinstance(value, dict) else number_difference)(result[name], value):
                return Outcome("failed", f"{name} on rank {rank}: {difference}")
    return Outcome("equal")


def number_difference(actual, expected):
    return None if actual == pytest.approx(expected) else f"{actual}, and in plain PyTorch {expected}"


def tensor_difference(actual, expected):
    if actual.keys() != expected.keys():
        return f"only one side has {sorted(actual.keys() ^ expected.keys())}"
    errors = {key: (torch.tensor(actual[key]) - expected[key]).abs().nan_to_num(math.inf).max() for key in expected}
    worst = max(errors, key=errors.get)
    return f"{worst} is off by {errors[worst]:.1e}" if errors[worst] > TOLERANCE else None


def shrink(program, outcome, timeout):
    """Drops one thing at a time for as long as the program still fails."""
    needed = set()
    while True:
        for simpler in program.simpler():
            dropped = frozenset(program.habits.keys() - simpler.habits.keys()) or (simpler.engines, simpler.save_after)
            if dropped in needed:
                continue
            if (result := judge(simpler, timeout)).verdict == "failed":
                program, outcome = simpler, result
                break
            needed.add(dropped)
        else:
            return program, outcome
