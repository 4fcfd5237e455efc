"""Measures placement and training steps on the GPU, and writes bench-gpu.json as it goes. It needs no network."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.results import FILE, PARTS, tables
from benchmarks.machine import ROOT, describe
from benchmarks.models import SHAPES


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, help="the results' folder: results, or for a tiny run build/benchmarks")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="measure these, and keep the file's other parts")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after so long, keeping what is measured")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1B", "8B"], help="the sweep takes the first")
    parser.add_argument("--step-shapes", nargs="+", choices=SHAPES, default=["110M", "1B"])
    parser.add_argument("--tiny", action="store_true", help="only see that the code runs")
    parser.add_argument("--simulated", action="store_true", help="a tiny run on the tests' simulated device")
    flags = parser.parse_args(arguments)
    if flags.tiny or flags.simulated:
        flags.tiny, flags.shapes, flags.step_shapes = True, ["tiny"], ["tiny-gqa"]
    flags.out = flags.out or ROOT / ("build/benchmarks" if flags.tiny else "results")
    return flags


def starting_results(flags):
    """An empty record of this machine, with the file's earlier parts if only some are to be measured."""
    if flags.simulated:
        os.environ.setdefault("SIMGPU_DEVICES", "1")
        sys.path.append(str(ROOT / "tests"))
        importlib.import_module("simgpu")
    machine, file = describe(), flags.out / FILE
    if machine["device_type"] == "cpu":
        sys.exit("torch finds no accelerator, so there is nothing to measure. ARGS=--simulated needs none.")
    results = {"machine": machine, "tiny": flags.tiny, "parts": {}}
    if flags.only and file.exists():
        earlier = json.loads(file.read_text())
        before, now = ({**each["machine"], "tiny": each["tiny"], "date": None} for each in (earlier, results))
        if changed := [key for key in now if before.get(key) != now[key]]:
            sys.exit(f"{file} was measured with another {changed[0]!r}. Leave out --only, or name another --out.")
        results["parts"] = earlier["parts"]
    return results


def write(results, folder):
    """Replaces the file in one step, so that it is whole whenever the run is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{FILE}.draft"
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(folder / FILE)


def start(part, flags, devices, scratch):
    """A part has processes of its own, so that it inherits no memory and its failure costs no other part."""
    launch = []
    if part in ("step-ddp", "step-fsdp") and devices > 1:
        launch = ["-m", "shardwright", "launch", "--nproc", str(devices)]
    shapes = flags.step_shapes if part.startswith("step-") else flags.shapes
    switches = [f"--{name}" for name in ("tiny", "simulated") if getattr(flags, name)]
    paths = [ROOT, ROOT / "src", ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, *launch, "-m", "benchmarks.gpu.part", str(scratch / "rows"), part, *shapes, *switches],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "TMPDIR": str(scratch)},
    )


def measure(part, flags, results, deadline):
    """Runs the part until it ends or the time is up, and returns its state. Each new row is written at once."""
    began, record = time.monotonic(), {"state": "stopped", "seconds": 0, "rows": []}
    results["parts"][part] = record
    write(results, flags.out)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "rows")
        file.touch()
        process = start(part, flags, results["machine"]["device_count"], Path(scratch))
        try:
            while process.returncode is None and time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                lines = file.read_text().split("\n")[:-1]  # without one that is still being written
                if len(lines) > len(record["rows"]):
                    record["rows"] = [json.loads(line) for line in lines]
                    write(results, flags.out)
            record["state"] = {0: "done", None: "out of time"}.get(process.returncode, "failed")
        finally:
            _stop(process)
    record["seconds"] = round(time.monotonic() - began)
    write(results, flags.out)
    print(f"{part}: {record['state']} after {record['seconds']} s, with {len(record['rows'])} rows", flush=True)
    return record["state"]


def _stop(process):
    process.terminate()  # a launcher passes it on to its ranks
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()


def main(arguments=None):
    flags = parse(arguments)
    results, missing = starting_results(flags), []
    deadline = time.monotonic() + 60 * flags.minutes
    for part in flags.only or PARTS:
        if time.monotonic() >= deadline or measure(part, flags, results, deadline) != "done":
            missing.append(part)
    if flags.tiny:
        print("\nA tiny run shows that the code runs. Its figures mean nothing.")
    print(f"\n{tables(results)}\nThe figures are in {flags.out / FILE}.")
    if missing:
        sys.exit(f"Some parts did not finish. To add them to that file, run again with --only {' '.join(missing)}")


if __name__ == "__main__":
    main()
