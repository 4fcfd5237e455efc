"""The slice of the random programs that CI runs. `python -m programs` runs any others."""

import pytest

from harness import ALL
from programs.habits import HABITS
from programs.program import Program, draw
from programs.runner import judge


def quick_slice():
    """The first programs, and for each habit the first one that has it and may not be refused."""
    programs = [draw(seed) for seed in range(1000)]
    certain = [program for program in programs if not any(map(program.may_be_refused, program.engines))]
    chosen = programs[: 8 * len(ALL)]
    for name in HABITS:
        first = next(program for program in certain if name in program.habits)
        if first not in chosen:
            chosen.append(first)
    return chosen


@pytest.mark.sampled(12)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("program", quick_slice(), ids=lambda program: f"{program.seed}-{program.engines[0]}")
def test_a_random_program_ends_as_in_plain_pytorch_or_is_refused(program):
    outcome = judge(program)
    assert outcome.verdict != "failed", f"seed {program.seed}: {program}\n{outcome.reason}\n{outcome.details}"


def test_a_refusal_that_no_habit_allows_is_a_failure():
    program = Program(seed=0, engines=("ddp", "ddp"), habits={"accumulate": 0}, batches=3, save_after=None)
    outcome = judge(program)
    assert outcome.verdict == "failed"
    assert "no habit allows this refusal on ddp" in outcome.reason
