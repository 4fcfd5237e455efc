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
# Each is a module here, with `measure(run, ranks, tiny)`, which returns plain JSON values, and `tables(found)`,
# which turns them into Markdown. `run(ranks, "MODULE.FUNCTION", *arguments)` calls a scenario in fresh ranks.
MODULES = (
    "trainers",
    "room",
    "peaks",
    "parallel",
)
GROUPS = ("import", "explain", "scaling", "overhead", "step", "prepare", "host", "checkpoint", "counts", *MODULES)


def module_of(group):
    return importlib.import_module(f"benchmarks.{group}")


def measure(ranks, name, *arguments):
    print(time.strftime("%X"), name, *arguments, f"on {ranks}:", end=" ", file=sys.stderr, flush=True)
    start = time.monotonic()
    env = {**os.environ, "OMP_NUM_THREADS": "1", "SIMGPU_DEVICES": str(ranks)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), env.get("PYTHONPATH")]))
    launch = ["-m", "shardwright", "launch", "--nproc", str(ranks)] * (ranks > 1 or "single" not in arguments)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        command = [sys.executable, *launch, "-m", "benchmarks.scenarios", out, name, *map(str, arguments)]
        subprocess.run(command, env=env, check=True, timeout=1200, stdout=subprocess.DEVNULL)
        print(f"{time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
        return json.loads(out.read_text())


def measure_group(group, ranks, tiny):
    devices = torch.accelerator.device_count()
    shapes, small, few, many = (["tiny"], "tiny", 1, 2) if tiny else (["11M", "35M", "110M"], "small", 7, 36)
    ends = dict.fromkeys((shapes[0], shapes[-1]))
    if group in MODULES:
        return module_of(group).measure(measure, ranks, tiny)
    if group == "import":
        return measure(1, "imports", min(few, 5))
    if group == "explain":
        return measure(1, "explain", few)
    if group == "scaling":
        return measure(1, "scaling", 10 if tiny else 1000, min(few, 3))
    if group == "overhead":
        return measure(1, "step", "single", "trifle", 4 * many)
    if group == "step":
        names = engines(ranks, tiny)
        return {name: measure(1 if name == "single" else ranks, "step", name, small, many) for name in names}
    if ranks == 1:  # the other groups are about sharding
        return {}
    if group == "prepare":
        if devices:
            return {shape: measure(ranks, "prepare", shape, few) for shape in shapes}
        placed = {shape: measure(ranks, "simulated prepare", shape, few) for shape in shapes}
        return placed | {f"{shape} on CPU ranks": measure(ranks, "prepare", shape, few) for shape in ends}
    if group == "host":
        names = ["shardwright", "hand-written"] if tiny else ["shardwright", "hand-written", "accelerate"]
        if not tiny and importlib.util.find_spec("lightning_fabric"):
            names.append("Fabric")
        return {name: measure(ranks, "host", shapes[-1], name) for name in names}
    if group == "checkpoint":
        return {shape: measure(ranks, "checkpoint", shape, few) for shape in ends}
    if devices:  # the counts are the simulator's
        return {}
    return {str(n): measure(n, "simulated counts", shapes[0]) for n in ([2] if tiny else [2, 4, 8])}


def engines(ranks, tiny):
    if ranks == 1:
        return ["single"]
    if tiny:
        return ["fsdp"]
    names = ["single", "ddp", "fsdp"]
    if importlib.util.find_spec("deepspeed"):
        names += ["zero1", "zero2", "zero3"]
    if importlib.util.find_spec("fairscale"):
        names.append("fairscale")
    return names


def measure_into(file, only, tiny):
    """Writes the file after each group, so that `--only` can finish a run that stopped."""
    ranks = min(torch.accelerator.device_count() or 2, 8)
    results = setting = {"machine": report.machine(), "ranks": ranks, "tiny": tiny}
    if only and file.exists():
        results = json.loads(file.read_text())
        if changed := [key for key in setting if results.get(key) != setting[key]]:
            sys.exit(f"{file} was measured with another {changed[0]!r}. Leave out --only, or name another --out.")
    for group in only or GROUPS:
        results[group] = measure_group(group, ranks, tiny)
        file.write_text(json.dumps(results, indent=1))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/benchmarks")
    parser.add_argument("--tiny", action="store_true", help="only see that the code runs")
    parser.add_argument("--publish", action="store_true", help="put the last run's figures into docs/performance.md")
    parser.add_argument("--only", nargs="+", choices=GROUPS, help="measure these again, and keep the other results")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    if flags.only or not flags.publish:
        measure_into(flags.out / "results.json", flags.only, flags.tiny)
    results = json.loads((flags.out / "results.json").read_text())
    if missing := [group for group in GROUPS if group not in results]:
        print(f"The tables also need --only {' '.join(missing)}", file=sys.stderr)
        sys.exit(1 if flags.publish else 0)
    own = [module_of(group).tables(results[group]) for group in MODULES if results[group]]
    text = "\n".join([report.tables(results), *own])
    (flags.out / "results.md").write_text(text)
    report.plot(results, (ROOT / "docs" if flags.publish else flags.out) / "performance.png")
    if flags.publish:
        page, mark = ROOT / "docs/performance.md", "<!-- figures -->\n"
        before, _, after = page.read_text().split(mark)
        page.write_text(mark.join([before, text, after]))
    print(text)


if __name__ == "__main__":
    main()
