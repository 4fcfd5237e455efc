"""The results file of the GPU cases. Runs of one source on one kind of machine add up."""

import collections
import hashlib
import json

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


class Results:
    def __init__(self, file, machine):
        self.file, self.set_aside = file, None
        self.data = {"machine": machine, "source": source_digest(), "all_files": False}
        self.data |= {"not_installed": [], "sharing": [], "cases": {}}
        if file.exists():
            self._continue(file)
        self.cases = self.data["cases"]

    def _continue(self, file):
        try:
            earlier = json.loads(file.read_text())
            same = earlier["source"] == self.data["source"] and all(
                earlier["machine"][key] == self.data["machine"][key] for key in _KIND_OF_MACHINE
            )
        except (ValueError, KeyError, TypeError):
            same = False
        if same:
            self.data = earlier | {"machine": self.data["machine"]}
        else:
            self.set_aside = file.replace(file.with_suffix(".old.json"))

    def expect(self, name, **facts):
        self.cases.setdefault(name, {"outcome": NOT_REACHED}).update(facts)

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
        summary = {"statement": self.statement(), "totals": self.totals()}
        self.file.parent.mkdir(parents=True, exist_ok=True)
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(summary | self.data | summary, indent=1) + "\n")
        draft.replace(self.file)
