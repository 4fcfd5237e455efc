"""The results file of the GPU cases. Runs of one source on one kind of machine add up, also at the same time."""

import collections
import fcntl
import hashlib
import json
import os
import time
from contextlib import contextmanager

from harness.gpus import NOT_REACHED
from harness.programs import ROOT

OUTCOMES = ("passed", "failed", "skipped", NOT_REACHED)
_KIND_OF_MACHINE = ("device", "device_count", "python", "torch", "accelerate", "transformers")


def source_digest():
    """Identifies the code that ran, also in a copy that has no git history."""
    digest = hashlib.sha256()
    for file in sorted([*ROOT.glob("src/**/*.py"), *ROOT.glob("tests/**/*.py")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


@contextmanager
def _locked(folder):
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Results:
    def __init__(self, file, machine):
        self.file, self.set_aside = file, None
        self.data = {"machine": machine, "source": source_digest(), "all_files": False}
        self.data |= {"not_installed": [], "sharing": [], "cases": {}}
        self.cases = self.data["cases"]
        self.ran = set()  # here, and not in another run
        self.written_at = 0.0
        with _locked(file.parent):
            self._add_other_runs()

    def _add_other_runs(self):
        if not self.file.exists():
            return
        try:
            stored = json.loads(self.file.read_text())
            same = stored["source"] == self.data["source"] and all(
                stored["machine"][key] == self.data["machine"][key] for key in _KIND_OF_MACHINE
            )
        except (ValueError, KeyError, TypeError):
            same = False
        if not same:
            self.set_aside = self.file.replace(self.file.with_suffix(".old.json"))
            return
        self.cases.update({name: case for name, case in stored["cases"].items() if name not in self.ran})
        self.data["all_files"] |= stored["all_files"]
        self.data["sharing"] = sorted({*self.data["sharing"], *stored["sharing"]})

    def expect(self, name, **facts):
        self.cases.setdefault(name, {"outcome": NOT_REACHED}).update(facts)
        if "outcome" in facts:
            self.ran.add(name)

    def is_reached(self, name):
        return self.cases[name]["outcome"] != NOT_REACHED

    def totals(self):
        counts = collections.Counter(case["outcome"] for case in self.cases.values())
        return {outcome: counts[outcome] for outcome in OUTCOMES}

    def statement(self):
        """What the docs may say of this run."""
        machine = self.data["machine"]
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.totals().items())
        ways = collections.Counter(case["ran"] for case in self.cases.values() if case["outcome"] == "passed")
        versions = f"torch {machine['torch']}, CUDA {machine['cuda']}, NCCL {machine['nccl']}"
        where = f"On {machine['device_count']} × {machine['device']} ({versions})"
        if machine["device_type"] != "cuda":
            where = "In a rehearsal, on no GPU"
        sentences = [f"{where}, of {len(self.cases)} cases: {counts}."]
        if ways:
            sentences.append(f"Passed: {', '.join(f'{count} {way}' for way, count in sorted(ways.items()))}.")
        if self.data["not_installed"]:
            sentences.append(f"Not installed, so not tested: {', '.join(self.data['not_installed'])}.")
        if not self.data["all_files"]:
            sentences.append("Only some test files were collected.")
        return " ".join(sentences)

    def write(self):
        with _locked(self.file.parent):
            self._add_other_runs()
            summary = {"statement": self.statement(), "totals": self.totals()}
            draft = self.file.with_suffix(".draft")
            draft.write_text(json.dumps(summary | self.data, indent=1) + "\n")
            draft.replace(self.file)
        self.written_at = time.monotonic()
