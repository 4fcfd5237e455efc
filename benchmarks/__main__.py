"""Runs every scenario on what this machine has, and writes JSON, a table and plots."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import report

ROOT = Path(__file__).parents[1]


def measure(ranks, name, *arguments):
    print(time.strftime("%X"), f"{name} {' '.join(map(str, arguments))} on {ranks}", file=sys.stderr, flush=True)
    env = {**os.environ, "OMP_NUM_THREADS": "1", "SIMGPU_DEVICES": str(ranks)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), env.get("PYTHONPATH")]))
    launch = ["-m", "shardwright", "launch", "--nproc", str(ranks)] * (ranks > 1 or "single" not in arguments)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        command = [sys.executable, *launch, "-m", "benchmarks.scenarios", out, name, *map(str, arguments)]
        subprocess.run(command, env=env, check=True, timeout=1200, stdout=subprocess.DEVNULL)
        return json.loads(out.read_text())


def measure_all(tiny):
    devices = torch.accelerator.device_count()
    ranks, engines = min(devices or 2, 8), ["single", "ddp", "fsdp"]
    engines += ["zero1", "zero2", "zero3"] * bool(importlib.util.find_spec("deepspeed"))
    engines += ["fairscale"] * bool(importlib.util.find_spec("fairscale"))
    shapes, small, few, many = (["tiny"], "tiny", 1, 2) if tiny else (["11M", "35M", "110M"], "small", 7, 50)
    engines = ["fsdp"] if tiny else engines
    placed = "prepare" if devices else "simulated prepare"  # between CPU ranks there is nothing to place
    prepares = {shape: measure(ranks, placed, shape, few) for shape in shapes}
    for shape in () if devices else dict.fromkeys((shapes[0], shapes[-1])):
        prepares[f"{shape} on CPU ranks"] = measure(ranks, "prepare", shape, min(few, 3))
    names = list(prepares.values())[-1]["prepare"]
    return {
        "machine": report.machine(),
        "ranks": ranks,
        "import": measure(1, "imports", few),
        "explain": measure(1, "explain", few),
        "overhead": measure(1, "step", "single", "trifle", 3 * many),
        "step": {name: measure(1 if name == "single" else ranks, "step", name, small, many) for name in engines},
        "prepare": prepares,
        "host": {name: measure(ranks, "host", shapes[-1], name) for name in (list(names)[:2] if tiny else names)},
        "checkpoint": {
            shape: measure(ranks, "checkpoint", shape, min(few, 3)) for shape in dict.fromkeys((shapes[0], shapes[-1]))
        },
        "counts": {
            str(n): measure(n, "simulated counts", shapes[0]) for n in ([] if devices else [2] if tiny else [2, 4, 8])
        },
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/benchmarks")
    parser.add_argument("--tiny", action="store_true", help="only see that the code runs")
    parser.add_argument("--publish", action="store_true", help="put the last run's figures into docs/performance.md")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    if not flags.publish:
        (flags.out / "results.json").write_text(json.dumps(measure_all(flags.tiny), indent=1))
    results = json.loads((flags.out / "results.json").read_text())
    text = report.tables(results)
    (flags.out / "results.md").write_text(text)
    report.plot(results, (ROOT / "docs" if flags.publish else flags.out) / "performance.png")
    if flags.publish:
        page, mark = ROOT / "docs/performance.md", "<!-- figures -->\n"
        before, _, after = page.read_text().split(mark)
        page.write_text(mark.join([before, text, after]))
    print(text)


if __name__ == "__main__":
    main()
