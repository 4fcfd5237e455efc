"""Chooses this rank's device, and proves that it works."""

import os
import socket
from dataclasses import dataclass

import torch

from shardwright.errors import ShardwrightError, plural, suggest

CPU = torch.device("cpu")


@dataclass(frozen=True)
class DeviceChoice:
    """The device that a rank uses, and why."""

    device: torch.device
    reason: str
    broken: bool = False  # an accelerator was passed over because it does not work


def choose_device(wanted: str, local_rank: int) -> DeviceChoice:
    """Picks the device and makes it the current one. Only torch is asked, so no vendor plugin is imported."""
    kind, _, index = wanted.partition(":")
    if kind == "cpu":
        return DeviceChoice(CPU, "it was asked for")
    try:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if accelerator else 0
    except Exception as error:
        return _pass_over(wanted, f"the accelerator's runtime does not start ({error})")
    if kind != "auto" and (accelerator is None or kind != accelerator.type or (index and not index.isdecimal())):
        raise ShardwrightError(
            f"device={wanted!r} was asked for, but torch {torch.__version__} finds no such device here.",
            suggest(kind, ["auto", "cpu", *([accelerator.type] if accelerator else [])]),
        )
    if accelerator is None or count == 0:
        return DeviceChoice(CPU, "torch finds no accelerator")
    # A launcher that shows each rank one device calls it 0. `World` checks that they are different devices.
    device = torch.device(accelerator.type, int(index) if index else local_rank if count > 1 else 0)
    if device.index >= count:
        raise ShardwrightError(
            f"local rank {local_rank} needs {device}, but only {count} {device.type} devices are visible.",
            f"Start at most {count} ranks on this node and name no higher index, or pass device='cpu'.",
        )
    try:
        torch.accelerator.set_device_index(device.index)
        if torch.ones(2, device=device).sum().item() != 2:
            raise RuntimeError("1 + 1 was not 2")
    except Exception as error:
        return _pass_over(wanted, f"{device} does not work ({error})")
    return DeviceChoice(device, f"torch finds {count} {device.type} {plural('device', count)}, and this one computes")


def _pass_over(wanted: str, why: str) -> DeviceChoice:
    if wanted != "auto":
        raise ShardwrightError(f"device={wanted!r} was asked for, but {why}.", "Repair it, or pass device='cpu'.")
    return DeviceChoice(CPU, why, broken=True)


def identity(device: torch.device) -> str:
    """Returns text that two ranks share only if they are on one physical accelerator, and NCCL would refuse that."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = getattr(describe(device.index), "uuid", "") if describe else ""
    masks = sorted(item for item in os.environ.items() if item[0].endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK")))
    # NCCL takes ranks with different NCCL_HOSTIDs for different hosts, which is how `check` shares a GPU.
    return f"{socket.gethostname()} {os.environ.get('NCCL_HOSTID', '')} {device} {uuid} {masks}"


def usable_cores(ranks_on_node: int = 1) -> int:
    """Returns a rank's share of the machine's cores, or those that it is bound to if they are fewer."""
    share = (os.cpu_count() or 1) // ranks_on_node
    if hasattr(os, "sched_getaffinity"):  # only Linux binds a process to cores
        share = min(share, len(os.sched_getaffinity(0)))
    return max(share, 1)


def capacity(device: torch.device, ranks_on_node: int = 1) -> int | None:
    """Returns the bytes of memory that a rank has on the device, where that can be known."""
    try:
        if device.type == "cpu":
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks_on_node
        return torch.accelerator.get_memory_info(device.index)[1]
    except (AttributeError, RuntimeError, ValueError):
        return None


def in_use(device: torch.device) -> int:
    """Returns the bytes of an accelerator that tensors, its runtime and other processes hold."""
    if device.type == "cpu" or capacity(device) is None:
        return 0
    free, total = torch.accelerator.get_memory_info(device.index)
    cached = torch.accelerator.memory_reserved(device.index) - torch.accelerator.memory_allocated(device.index)
    return total - free - max(cached, 0)
