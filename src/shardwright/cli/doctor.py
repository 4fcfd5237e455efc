"""`shardwright doctor`. It imports nothing that could be broken, torch included."""

import argparse
import glob
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any

from shardwright import __version__, versions
from shardwright.cli import probes
from shardwright.errors import ShardwrightError
from shardwright.log import size_text

_PACKAGES = ("torch", "accelerate", "safetensors", "deepspeed", "fairscale", "transformers", "peft")
_VARIABLES = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|OMPI_COMM_WORLD_(LOCAL_)?(RANK|SIZE)|PMI_(RANK|SIZE)|SHARDWRIGHT_\w+"
    r"|SLURM_(PROCID|LOCALID|NTASKS|NNODES|STEP_(ID|NUM_TASKS|NODELIST))|\w+_VISIBLE_DEVICES|ACCELERATE_USE_\w+|DS_ACCELERATOR"
)
# The module that other libraries import to look for the hardware, its device type, and the packages that bring it.
_PLUGINS = {
    "habana_frameworks.torch": ("hpu", "habana-torch-plugin", "habana-torch-dataloader", "optimum-habana"),
    "intel_extension_for_pytorch": ("xpu", "intel-extension-for-pytorch"),
    "torch_npu": ("npu", "torch-npu"),
    "torch_mlu": ("mlu", "torch-mlu"),
    "torch_musa": ("musa", "torch-musa"),
    "torch_xla": ("xla", "torch-xla"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc", type=int, help="also run an all-reduce and a step on each engine, on this many ranks"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(chosen: argparse.Namespace) -> int:
    if chosen.nproc is not None and chosen.nproc < 1:
        raise ShardwrightError(f"--nproc {chosen.nproc} is not valid.", "Use 1 or more.")
    report = _examine()
    if chosen.nproc and not report["problems"]:
        engines = [name for name, answer in report["engines"].items() if "error" not in answer]
        launch = ["-m", "shardwright", "launch", "--nproc", str(chosen.nproc)]
        report["test"] = _ask("step", *engines, through=launch, timeout=300)
        report["problems"] += [f"on {chosen.nproc} ranks, {name}: {why}" for name, why in report["test"].items() if why]
    report["ok"] = not report["problems"]
    print(json.dumps(report, indent=2) if chosen.json else _text(report))
    return int(not report["ok"])


def _ask(*question: str, through: list[str] | None = None, timeout: float = 90) -> dict[str, Any]:
    command = [sys.executable, *(through or ()), probes.__file__, *question]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {timeout} s"}
    answers = [line.removeprefix(probes.ANSWER) for line in done.stdout.splitlines() if line.startswith(probes.ANSWER)]
    last = " ".join(done.stderr.strip().splitlines()[-2:])
    return json.loads(answers[0]) if answers else {"error": f"it crashed with status {done.returncode}. {last}".strip()}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def _examine() -> dict[str, Any]:
    questions: dict[str, tuple[str, ...]] = {"deepspeed": ("deepspeed",), "fairscale": ("module", "fairscale.optim")}
    questions |= {name: ("module", name) for name in (*_PLUGINS, "accelerate")}
    questions = {name: question for name, question in questions.items() if _is_installed(name)}
    questions |= {"devices": ("devices",), "launcher": ("launcher",)}
    if untested := versions.untested({name: _version(name) for name in versions.NEWEST_TESTED}):
        questions["compatibility"] = ("compatibility",)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        answers = dict(zip(questions, pool.map(lambda question: _ask(*question), questions.values()), strict=True))
    found, absent = answers["devices"], {"error": "not installed"}
    report: dict[str, Any] = {
        "versions": {
            "shardwright": __version__,
            "python": platform.python_version(),
            **{p: _version(p) for p in _PACKAGES},
        },
        "device": found,
        "engines": dict.fromkeys(("ddp", "fsdp"), {"error": "torch does not work"} if "error" in found else {})
        | {name: answers.get(name, absent) for name in ("deepspeed", "fairscale")},
        "launcher": {
            **answers["launcher"],
            "variables": {k: v for k, v in os.environ.items() if _VARIABLES.fullmatch(k)},
        },
        "problems": list(
            dict.fromkeys(answers[name]["error"] for name in ("devices", "launcher") if "error" in answers[name])
        ),
    }
    report["warnings"] = _warnings(answers)
    if untested:
        checked = answers["compatibility"]
        failures = [checked["error"]] if "error" in checked else checked["failures"]
        report["warnings"].append(versions.describe(untested, failures))
    return report


def _warnings(answers: dict[str, Any]) -> list[str]:
    found, warnings = answers["devices"], []
    if found.get("built_for") == "cpu" and (
        glob.glob("/dev/nvidia[0-9]*") or os.path.exists("/dev/kfd") or _smi_lists()
    ):
        warnings.append(
            "this machine has a GPU, but torch is a CPU-only build. Install a build for it from pytorch.org."
        )
    if found.get("broken"):
        warnings.append(f"training would run on the CPU, because {found['reason']}.")
    for module, (device, *packages) in _PLUGINS.items():
        if module in answers and (
            error := answers[module].get("error") or (found.get("auto") != device and "no device")
        ):
            installed = list(filter(_version, packages)) or packages[:1]
            warnings.append(
                f"{module.partition('.')[0]} is installed without its hardware or runtime ({error}), and other "
                f"libraries may pick it. Remove it: pip uninstall {' '.join(installed)}"
            )
    for name in ("accelerate", "deepspeed", "fairscale"):
        if error := answers.get(name, {}).get("error"):
            warnings.append(f"{name} does not import ({error}). Reinstall it, if you use it.")
    believes = answers.get("deepspeed", {}).get("believes")
    if believes and believes != found.get("auto", believes):
        warnings.append(f"DeepSpeed by itself picks {believes}; shardwright holds it to {found['auto']}.")
    return warnings


def _smi_lists() -> bool:
    try:
        tool = shutil.which("nvidia-smi")
        return bool(tool and subprocess.run([tool, "-L"], capture_output=True, timeout=10).returncode == 0)
    except (OSError, subprocess.TimeoutExpired):
        return False


def _text(report: dict[str, Any]) -> str:
    found, launch = report["device"], report["launcher"]
    rows = [("versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version))]
    for each in found.get("devices", ()):
        rows.append(
            (
                "device",
                " ".join(filter(None, (each["device"], each["name"], each["memory"] and size_text(each["memory"])))),
            )
        )
    if "auto" in found:
        rows.append(("auto picks", f"{found['auto']}, because {found['reason']}"))
    for name, answer in report["engines"].items():
        believes = f", and believes that it is on {answer['believes']}" if "believes" in answer else ""
        rows.append((name, answer.get("error", "imports") + believes))
    if "error" not in launch:
        place = "rank {rank} of {size} under {launcher}, to meet at {address}:{port}".format(**launch)
        rows.append(("launcher", place if launch["size"] > 1 else "one process"))
    rows += [("variable", f"{name}={value}") for name, value in launch["variables"].items()]
    rows += [("test", f"{name}: {why or 'works'}") for name, why in report.get("test", {}).items()]
    rows += [(kind, text) for kind in ("warning", "problem") for text in report[f"{kind}s"]]
    verdict = "Training can start." if report["ok"] else "Training cannot start."
    return "\n".join([*(f"{label:<12}{text}" for label, text in rows), "", verdict])
