"""Divides the suite between `make test` and `make test-slow`, by marking cases as slow.

Every test stays in `make test` unless it was marked by hand. Of a test that runs on several engines or devices, it
keeps just enough cases to have every value of the test's own arguments, and two engines. Which engines differs from
test to test, so each feature is tried, and each engine on its share of them. A test whose cases are costly or very many
is marked `sampled(n)`, and keeps only its first n. The cases that this leaves to `make test-slow` are marked `variant`.
"""

import time
import zlib
from collections import defaultdict

import pytest

from harness.gpus import GPU, GPU_ALONE

ENGINES_KEPT = 2


def pytest_addoption(parser):
    parser.addoption("--until", type=float, help="skip the cases that have not begun by this Unix time, and say so")


def pytest_runtest_setup(item):
    until = item.config.getoption("until")
    if until and time.time() > until:
        pytest.skip("NOT RUN: out of time (--until)")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    by_test = defaultdict(list)
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("device") in (GPU, GPU_ALONE):
            item.add_marker(pytest.mark.slow)
        elif not item.get_closest_marker("slow"):
            by_test[item.nodeid.partition("[")[0]].append(item)
    for cases in by_test.values():
        for item in set(cases) - set(choose(cases)):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.variant)
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def choose(cases):
    """The same cases in every run."""
    if sampled := cases[0].get_closest_marker("sampled"):
        return cases[: sampled.args[0]]
    return _cover(cases) if hasattr(cases[0].function, "ranks") else cases


def _cover(cases):
    """For a test made by `on_ranks`. A simulated device shows more than a CPU, so it comes first."""
    cases = sorted(cases, key=lambda item: (item.callspec.params["device"] != "sim", zlib.crc32(item.name.encode())))
    missing = set().union(*map(_values, cases))
    engines = {_engine(item) for item in cases}
    chosen, tried = set(), set()
    while missing or len(tried) < min(ENGINES_KEPT, len(engines)):
        best = max(cases, key=lambda item: (len(_values(item) & missing), _engine(item) not in tried))
        chosen.add(best)
        tried.add(_engine(best))
        missing -= _values(best)
    return chosen


def _engine(item):
    return item.callspec.params["engine"]


def _values(item):
    """The test's own arguments, as (name, value) pairs. A value need not be hashable, and all cases share it."""
    return {(name, id(value)) for name, value in item.callspec.params.items() if name not in ("engine", "device")}
