"""Results as tables and plots."""

import contextlib
import platform
from importlib import metadata

import torch

from benchmarks.machine import processor
from shardwright.distributed.device import usable_cores

NAMES = ("hand-written", "accelerate", "Fabric", "shardwright")
COLOURS = ("#8c8c8c", "#e69f00", "#9467bd", "#0072b2")
PREPARE_TARGETS = {"11M": 1.0, "35M": 1.0, "110M": 0.6}  # on devices


def machine():
    versions = {"python": platform.python_version()}
    for package in ("torch", "accelerate", "lightning-fabric", "deepspeed", "fairscale"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name = getattr(torch.get_device_module(), "get_device_name", lambda _: str(torch.accelerator.current_accelerator()))
    devices = [name(index) for index in range(torch.accelerator.device_count())]
    return {"processor": processor(), "cores": usable_cores(), "devices": devices, "versions": versions}


def table(head, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)) + "\n"


def ratio(found):
    return "{median:.2f}× ({low:.2f}–{high:.2f})".format(**found["ratio"])


def duration(seconds):
    return (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.0f} ms"
        if seconds >= 0.01
        else f"{seconds * 1e3:.1f} ms"
    )


def verdict(value, target):
    return "" if target is None else f"≤ {target:g}" + ("" if round(value, 2) <= target else ", **not met**")


def timed_row(label, found, target=None):
    base = duration(found["hand-written"]["seconds"]["median"]) if "seconds" in found["hand-written"] else "1.00×"
    others = [ratio(found[name]) if name in found else "" for name in NAMES[1:]]
    return label, base, *others, verdict(found["shardwright"]["ratio"]["median"], target)


def share_row(label, found, target=None):
    return label, *(f"{found[name]:.2f}" if name in found else "" for name in NAMES), verdict(found[NAMES[-1]], target)


def scaling_table(found):
    few = found["tensors"]
    rows = [
        (engine, duration(times["few"]), duration(times["many"]), f"{times['many'] / times['few']:.1f}×")
        for engine, times in found["engines"].items()
    ]
    return table(("CPU time of `prepare` on one rank", f"{few:,} tensors", f"{10 * few:,} tensors", "ratio"), rows)


def tables(results):
    facts, ranks, counts = results["machine"], results["ranks"], results["counts"]
    rows = [timed_row("`import`, against torch alone", results["import"], 1.05)]
    rows += [timed_row("One process, a trifling step", results["overhead"], 1.05)]
    rows += [timed_row(f"Steady step, {engine}", found, 1.02) for engine, found in results["step"].items()]
    for shape, found in results["prepare"].items():
        rows += [timed_row(f"FSDP `prepare`, {shape}", found["prepare"], PREPARE_TARGETS.get(shape))]
        if found["first step"]:
            rows += [timed_row("… until the end of the first step", found["first step"], 1.02)]
    if results["host"]:
        rows += [share_row("FSDP `prepare`: peak host memory added, in models", results["host"])]
    for shape, found in results["checkpoint"].items():
        rows += [timed_row(f"FSDP {what}, {shape} with AdamW", found[what]) for what in ("save", "load")]
    for n, found in counts.items():
        rows += [
            share_row(
                f"FSDP on {n}: copied to a device, in models",
                {k: v["copied"] for k, v in found.items()},
                1 / int(n) + 0.02,
            )
        ]
    if "2" in counts:
        found = counts["2"]
        rows += [
            share_row("FSDP on 2: peak device memory in `prepare`", {k: v["peak"] for k, v in found.items()}, 0.52)
        ]
        steps = {name: each["step"] for name, each in found.items()}
        added = {name: sum(max(step[key] - steps[NAMES[0]][key], 0) for key in step) for name, step in steps.items()}
        rows += [share_row("Collectives, syncs and transfers added to a step", added, 0)]

    own = [
        (f"Background `save` against a blocking one, {k}", v["background"], 0.3)
        for k, v in results["checkpoint"].items()
    ]
    own += [("`explain` of 70B against building it on meta", results["explain"]["against building"], 1)]
    own += [("`explain` of ten times the layers", results["explain"]["deeper"], None)]
    prepares = results["prepare"]
    stages = [
        (stage, *(duration(v["stages"][stage]) for v in prepares.values()))
        for stage in next((found["stages"] for found in prepares.values()), ())
    ]
    keys = ("prepare exchanges", "save exchanges", "written", "manifest")
    growth = [(n, *(round(found["shardwright"][key], 3) for key in keys)) for n, found in counts.items()]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    hardware = ", ".join(sorted(set(facts["devices"]))) or "CPU"
    return "\n".join(
        [
            f"{ranks} {hardware} ranks on {facts['cores']} cores of {facts['processor']}, with {versions}.\n",
            table(("", *NAMES, "target"), rows),
            table(("", "shardwright", "target"), [(k, ratio(v), verdict(v["ratio"]["median"], t)) for k, v, t in own]),
            table(("stage of `prepare`", *prepares), stages),
            scaling_table(results["scaling"]),
            table(("ranks", "barriers in `prepare`", "in `save`", "share written by a rank", "manifest bytes"), growth),
        ]
    )


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure((11, 3.6), layout="constrained")
    panels = {
        "Step": {"trifle": results["overhead"], **results["step"]},
        "FSDP prepare": {
            shape.replace(" on CPU ranks", "\nCPU"): found["prepare"] for shape, found in results["prepare"].items()
        },
    }
    for axes, (title, groups) in zip(figure.subplots(1, 2, width_ratios=(2, 1)), panels.items(), strict=True):
        for number, (name, colour) in enumerate(zip(NAMES, COLOURS, strict=True)):
            found = {place: group[name]["ratio"] for place, group in enumerate(groups.values()) if name in group}
            errors = [[abs(each[edge] - each["median"]) for each in found.values()] for edge in ("low", "high")]
            heights = [each["median"] for each in found.values()]
            axes.bar(
                [place + (number - 1.5) * 0.2 for place in found], heights, 0.2, yerr=errors, color=colour, label=name
            )
        axes.set(title=title, xticks=range(len(groups)), xticklabels=list(groups), ylabel="time against hand-written")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)
