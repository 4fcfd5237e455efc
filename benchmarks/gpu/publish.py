"""Rewrites the GPU section of docs/performance.md from the results of `make bench-gpu` and `make test-gpu`."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.gpu.results import FILE, tables, unfinished
from benchmarks.machine import ROOT

MARK = "<!-- gpu -->\n"
TESTS_FILE = "test-gpu.json"
_VERSIONS = {"driver": "driver", "cuda": "CUDA", "cudnn": "cuDNN", "nccl": "NCCL", "python": "Python"}
_VERSIONS |= {name: name for name in ("torch", "accelerate", "safetensors")}


def section(folder):
    """The section's text, from whichever of the two files the folder holds."""
    bench, tests = _read(folder / FILE), _read(folder / TESTS_FILE)
    figures = tables(bench) if bench else ""
    if tests:
        on_tests = f"`make test-gpu`, {tests['machine']['date']}. {tests['statement']}\n"
    elif figures:
        on_tests = "The tests have run on CUDA only by simulation.\n"
    else:
        return "**CUDA has been exercised only by simulation, and there is no GPU figure.**\n"
    if not figures:
        return f"**There is no GPU figure.**\n\n{on_tests}"
    paragraphs = [_hardware(bench["machine"]), figures]
    if parts := unfinished(bench):
        paragraphs.append(f"These parts did not finish: {', '.join(parts)}.\n")
    return "\n".join([*paragraphs, on_tests])


def _read(file):
    """The file's results, or None if there is no file. Those of a rehearsal are refused."""
    if not file.exists():
        return None
    results = json.loads(file.read_text())
    if (kind := results["machine"]["device_type"]) != "cuda":
        sys.exit(f"{file} comes from a run on {kind!r}, which is not a CUDA GPU. Remove it, or run on one.")
    if results.get("tiny"):
        sys.exit(f"{file} comes from a tiny run, whose figures mean nothing. Remove it, or run without --tiny.")
    return results


def _hardware(machine):
    versions = ", ".join(f"{name} {machine[key]}" for key, name in _VERSIONS.items() if machine[key])
    commit = f", at commit {machine['commit']}" if machine["commit"] else ""
    devices = f"{machine['device_count']} × {machine['device']} ({machine['device_memory'] / 2**30:.0f} GiB)"
    host = f"{machine['cores']} cores of {machine['cpu']}"
    return f"`make bench-gpu`, {machine['date']}{commit}. {devices} and {host}, with {versions}.\n"


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.publish", description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "results", help="the folder that holds the two files")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    flags = parser.parse_args(arguments)
    if not flags.results.is_dir() and flags.results != parser.get_default("results"):
        parser.error(f"{flags.results} is not a folder")
    before, _, after = flags.page.read_text(encoding="utf-8").split(MARK)
    flags.page.write_text(MARK.join([before, section(flags.results), after]), encoding="utf-8")


if __name__ == "__main__":
    main()
