"""Runs many programs, and goes on after failures: PYTHONPATH=tests python -m programs --seeds 0:3000"""

import argparse
import collections
import sys
import warnings

from harness import ALL
from programs.habits import HABITS
from programs.program import draw
from programs.runner import judge, shrink


def seeds(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def parse():
    parser = argparse.ArgumentParser(prog="python -m programs", description=__doc__)
    parser.add_argument("--seeds", type=seeds, required=True, help="FIRST:STOP, or one seed, shown with its traceback")
    parser.add_argument("--engines", nargs="+", choices=ALL, default=ALL, help="only programs that stay on these")
    habits = {"nargs": "+", "choices": HABITS, "default": [], "metavar": "HABIT"}
    parser.add_argument("--having", **habits, help="only programs with all of these")
    parser.add_argument("--without", **habits, help="only programs with none of these")
    parser.add_argument("--no-shrink", action="store_true", help="show failures as they were drawn")
    parser.add_argument("--timeout", type=float, default=30, help="seconds after which ranks count as hung")
    return parser.parse_args()


def is_selected(program, arguments):
    habits = set(program.habits)
    on_engines = set(program.engines).issubset(arguments.engines)
    return on_engines and habits.issuperset(arguments.having) and habits.isdisjoint(arguments.without)


def main():
    arguments, totals, refusals = parse(), collections.Counter(), collections.Counter()
    warnings.simplefilter("ignore")
    for program in map(draw, arguments.seeds):
        if not is_selected(program, arguments):
            continue
        outcome = judge(program, arguments.timeout)
        totals[outcome.verdict] += 1
        if outcome.verdict == "refused":
            refusals[outcome.reason] += 1
        if outcome.verdict == "failed" or len(arguments.seeds) == 1:
            print(f"seed {program.seed} {outcome.verdict}: {program}\n    {outcome.reason}", flush=True)
        if outcome.verdict == "failed" and not arguments.no_shrink:
            program, outcome = shrink(program, outcome, arguments.timeout)
            print(f"  shrunk: {program}\n    {outcome.reason}", flush=True)
        if len(arguments.seeds) == 1:
            print(outcome.details)
        elif totals.total() % 100 == 0:
            print(f"{totals.total()} programs so far, up to seed {program.seed}: {dict(totals)}", flush=True)
    for reason, count in refusals.most_common():
        print(f"refused {count} times: {reason}")
    print(", ".join(f"{totals[verdict]} {verdict}" for verdict in ("equal", "refused", "failed")))
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
