"""Describes the hardware and software that a run used, for its results file. It holds no host name and no path."""

import contextlib
import datetime
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from shardwright.distributed.device import usable_cores

ROOT = Path(__file__).parents[1]


def describe() -> dict:
    """Returns plain JSON values, with None for what this machine lacks. It starts the accelerator's runtime.

    `device_type` is "cuda" only on real NVIDIA devices. Memory is in bytes, and `device_memory` is one device's.
    """
    return {
        **_devices(),
        **_nvidia_versions(),
        "cpu": processor(),
        "cores": usable_cores(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: _version(package) for package in ("accelerate", "transformers", "safetensors")},
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "commit": _output("git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"),
    }


def processor():
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return platform.machine()


def _devices():
    if not torch.accelerator.is_available():
        return {"device_type": "cpu", "device": None, "device_count": 0, "device_memory": None}
    kind = torch.accelerator.current_accelerator().type
    name, memory = kind, None
    if read := getattr(torch.get_device_module(kind), "get_device_properties", None):
        properties = read(0)
        name, memory = getattr(properties, "name", kind), getattr(properties, "total_memory", None)
    count = torch.accelerator.device_count()
    return {"device_type": kind, "device": name, "device_count": count, "device_memory": memory}


def _nvidia_versions():
    versions = dict.fromkeys(("driver", "cuda", "cudnn", "nccl"))
    if not torch.cuda.is_available():
        return versions
    versions["driver"] = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    versions["cuda"] = torch.version.cuda
    # Either library can be left out of a build, or fail to load.
    with contextlib.suppress(AttributeError, RuntimeError):
        if number := torch.backends.cudnn.version():
            major, rest = divmod(number, 10000 if number >= 90000 else 1000)
            versions["cudnn"] = f"{major}.{rest // 100}.{rest % 100}"
    with contextlib.suppress(AttributeError, RuntimeError):
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def _version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _output(*command):
    """The first line that the command prints, or None if it is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0].strip() or None
