"""Lets several ranks share one accelerator, for `check` and the GPU tests on a machine with too few.

NCCL refuses two ranks on one GPU of one host. Each rank therefore poses as a host of its own, and they talk through
sockets. Where that fails, gloo carries the collectives. Both are tried first in processes that may hang or crash.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardwright._compat import gloo
from shardwright.distributed.addresses import loopback_interface
from shardwright.distributed.groups import backend_for
from shardwright.errors import ShardwrightError
from shardwright.nested import tensors_in

PROBE_TIMEOUT = 30.0  # seconds for the collectives
_START_TIMEOUT = 120.0  # for importing torch and opening the device, which a cold disk makes slow
# gloo reads the tensors of these as host memory, and crashes on a device's.
LEFT_OUT_BY_GLOO = ("send", "recv", "recv_anysource", "allgather_coalesced", "allgather_into_tensor_coalesced")


@dataclass(frozen=True)
class Devices:
    """A machine's accelerators, described so that another process can find them."""

    type: str
    count: int
    backend: str  # what carries their collectives
    module: str  # importing it gives torch this type of device
    folder: str = ""  # where the module is, if it is not installed

    @classmethod
    def like(cls, device: torch.device) -> "Devices":
        module = torch.get_device_module(device).__name__
        package = sys.modules[module.partition(".")[0]]
        location = getattr(package, "__path__", [package.__file__])[0]
        backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        return cls(device.type, torch.accelerator.device_count(), backend, module, os.path.dirname(str(location)))

    def load(self) -> None:
        if self.folder:
            sys.path.append(self.folder)
        importlib.import_module(self.module)

    def share(self, rank: int) -> None:
        """Makes this process one of the ranks that share the devices. Call it before any process group starts."""
        os.environ["LOCAL_RANK"] = str(rank % self.count)  # scripts and engines take it for the device's index
        os.environ["NCCL_HOSTID"] = f"shardwright-rank-{rank}"
        # NCCL would otherwise join the supposed hosts by InfiniBand or NVLink.
        os.environ.update(NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0")
        use_loopback()
        if self.backend == "gloo":
            self.load()
            dist.Backend.default_device_backend_map[self.type] = "gloo"
            _guard_gloo(self.type)


@dataclass(frozen=True)
class Sharing:
    """The way of sharing that passed the probe."""

    devices: Devices
    failures: tuple[str, ...] = ()  # of the backends that were tried before it

    def describe(self) -> str:
        """Returns the words that follow "the ranks share the device"."""
        if self.devices.backend != "gloo":
            return f"over {self.devices.backend}, each posing as a host of its own (NCCL_HOSTID)"
        because = f", because {'; '.join(self.failures)}" if self.failures else ""
        return (
            f"over gloo{because}. gloo waits on the host, which can hide stream races, and it cannot run these on "
            f"device tensors: {', '.join(LEFT_OUT_BY_GLOO)}"
        )


def find_sharing(devices: Devices, backends: Sequence[str] = (), timeout: float = PROBE_TIMEOUT) -> Sharing:
    """Tries the backends in turn: by default the devices' own, and then gloo."""
    failures: list[str] = []
    for backend in backends or dict.fromkeys([devices.backend, "gloo"]):
        failure = _probe(replace(devices, backend=backend, count=1), timeout)
        if not failure:
            return Sharing(replace(devices, backend=backend), tuple(failures))
        failures.append(f"{backend} {failure}")
    raise ShardwrightError(
        f"there are too few {devices.type} devices for the ranks, and two ranks cannot share one here.",
        *failures,
        "Check on the CPU, with SHARDWRIGHT_DEVICE=cpu and no device named in the script.",
    )


def use_loopback() -> None:
    """Keeps both backends off the network, which the machine may lack."""
    if name := loopback_interface():
        os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)


def _guard_gloo(device_type: str) -> None:
    """Reroutes DTensor's all-gather to one that gloo can run on a device, and refuses the calls that would crash."""
    gloo.reroute_functional_all_gather(device_type)
    for name in LEFT_OUT_BY_GLOO:
        gloo.call_before(name, partial(_refuse_device_tensors, name))


def _refuse_device_tensors(name: str, *args: Any, **kwargs: Any) -> None:
    if not all(tensor.is_cpu for tensor in tensors_in([args, kwargs])):
        raise ShardwrightError(
            f"gloo cannot run {name} on device tensors, and these ranks share a device over gloo.",
            "Use a device for each rank, or the CPU.",
        )


def _probe(devices: Devices, timeout: float) -> str:
    """Runs the engines' collectives on two ranks and one device. Returns what went wrong, or nothing."""
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder, contextlib.ExitStack() as stack:
        logs, ranks = [Path(folder, f"{rank}.log") for rank in range(2)], []
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", __name__, json.dumps(asdict(devices)), str(rank), folder]
            output = stack.enter_context(log.open("w"))
            ranks.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)
        started, deadline = False, time.monotonic() + _START_TIMEOUT
        while time.monotonic() < deadline:
            if not started and all(log.with_suffix(".started").exists() for log in logs):
                started, deadline = True, time.monotonic() + timeout
            statuses = [process.poll() for process in ranks]
            if statuses == [0, 0]:
                return ""
            for status, log in zip(statuses, logs, strict=True):
                if status:
                    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    return f"failed ({last[:300]})" if status > 0 else f"crashed (signal {-status})"
            time.sleep(0.05)
        if not started:
            return f"was not reached: the ranks did not open the device in {_START_TIMEOUT:g} s"
        return f"did not finish a few collectives in {timeout:g} s"


def _run_collectives(devices: Devices, rank: int, folder: str) -> None:
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    devices.share(rank)
    devices.load()
    torch.accelerator.set_device_index(0)
    mine = torch.full((2,), rank + 1.0, device=devices.type)
    Path(folder, f"{rank}.started").touch()
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group(backend_for(devices.type), store=store, rank=rank, world_size=2)
    total, first, full, mean = mine.clone(), mine.clone(), mine.new_empty(4), mine.new_empty(1)
    dist.all_reduce(total)
    dist.broadcast(first, 0)
    dist.all_gather_into_tensor(full, mine)
    dist.reduce_scatter_tensor(mean, mine, dist.ReduceOp.AVG)
    mesh = DeviceMesh.from_group(dist.group.WORLD, devices.type)  # type: ignore[arg-type]
    gathered = DTensor.from_local(mine, mesh, [Shard(0)]).full_tensor()
    found = [tensor.tolist() for tensor in (total, first, full, mean, gathered)]
    if found != [[3, 3], [1, 1], [1, 1, 2, 2], [1.5], [1, 1, 2, 2]]:
        raise RuntimeError(f"the collectives gave wrong numbers: {found}")
    store.set(f"done {rank}", "")
    store.wait([f"done {1 - rank}"])


if __name__ == "__main__":
    # The process ends at once either way, since NCCL's shutdown may wait for the other rank.
    try:
        _run_collectives(Devices(**json.loads(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
    except Exception as error:
        print(f"\n{type(error).__name__}:", *str(error).split(), flush=True)
        os._exit(1)
    os._exit(0)
