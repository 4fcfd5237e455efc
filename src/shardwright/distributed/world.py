"""This process's rank and device, and the process group behind them."""

import os
import signal
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwright.distributed import groups
from shardwright.distributed.control import ControlChannel
from shardwright.distributed.device import CPU, capacity, choose_device, identity
from shardwright.distributed.launcher import STOP_SIGNALS, Launch, read_launch
from shardwright.distributed.layout import job_layout
from shardwright.errors import ShardwrightError
from shardwright.log import warn

DEFAULT_TIMEOUT = 1800.0


@dataclass(eq=False)
class World:
    """This process's rank and device, as `world()` returns them.

    Attributes:
        rank: This process's number in the job, from 0.
        size: The number of ranks in the job.
        local_rank: This process's number on its node.
        device: The device that this rank trains on.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    device: torch.device = CPU
    local_size: int = field(default=1, repr=False)  # ranks on this node
    memory: int | None = field(default=None, repr=False)  # bytes on the smallest rank's device
    control: ControlChannel = field(default_factory=ControlChannel, repr=False)
    device_meshes: dict[Hashable, DeviceMesh] = field(default_factory=dict, repr=False)
    subgroups: dict[Hashable, dist.ProcessGroup] = field(default_factory=dict, repr=False)
    _group: Any = field(default=None, repr=False)

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """Which share of the data this rank reads, from 0. Ranks that share a batch have the same.

        It is `rank`, unless the job has `context_parallel` or `tensor_parallel`. Until `prepare` is given those, it
        goes by the launcher's flags, the `SHARDWRIGHT_*` variables and the config file.

        Example:
            sampler = DistributedSampler(dataset, sw.world().data_size, sw.world().data_rank)
        """
        return self.rank // job_layout(self.size).group_size

    @property
    def data_size(self) -> int:
        """The number of different batches in a step: `size` ÷ (`context_parallel` × `tensor_parallel`)."""
        return self.size // job_layout(self.size).group_size

    def barrier(self) -> None:
        """Waits until every rank has made this call. After `timeout` it raises, and names the ranks that have not.

        Example:
            sw.world().barrier()
        """
        self.control.barrier("barrier()")

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Lets the main rank run a block before the others do, for downloads and caches.

        Returns:
            A context that every rank enters. If the block raises on the main rank, all ranks raise.

        Example:
            with sw.world().main_first():
                dataset = load_dataset(name)
        """
        if self.is_main:
            with self.control.propagating_errors("main_first()"):
                yield
        else:
            self.control.barrier("main_first()")
            yield

    def should_stop(self) -> bool:
        """Asks whether the scheduler is about to end the job. Every rank calls it.

        From the first call on, neither SIGTERM nor SIGUSR1 ends the process.

        Returns:
            On all ranks alike, whether one of those signals has reached any of them.

        Example:
            if sw.world().should_stop():
                sw.save("run/last", model, opt, loader)
        """
        _signals.listen()
        _signals.announced = bool(self.control.barrier("should_stop()", int(_signals.received))[1])
        return _signals.announced

    @property
    def group(self) -> Any:
        """The group for collectives on this device. One process gets its own when an engine first asks."""
        if not dist.is_initialized():
            groups.start_alone(self.device.type, self.control.timeout or DEFAULT_TIMEOUT)
            self._group = None
        if self._group is None:
            self._group = dist.group.WORLD
            if not groups.default_group_serves(self.device.type):
                wait = timedelta(seconds=self.control.timeout or DEFAULT_TIMEOUT)
                self._group = dist.new_group(backend=groups.backend_for(self.device.type), timeout=wait)
                groups.set_timeout(self._group, wait.total_seconds())
        return self._group


class _Signals:
    """Notes the stop signals that this process gets, for `should_stop`."""

    received = False
    announced = False  # should_stop() has returned True
    listening = False

    def listen(self) -> None:
        if self.listening:
            return
        if threading.current_thread() is not threading.main_thread():
            raise ShardwrightError("should_stop() was first called outside the main thread.", "Call it there once.")
        for number in STOP_SIGNALS:
            earlier = signal.getsignal(number)

            def note(*arguments: Any, earlier: Any = earlier) -> None:
                self.received = True
                if callable(earlier):
                    earlier(*arguments)

            signal.signal(number, note)
        self.listening = True


@dataclass
class _Job:
    """What this process learned when it joined the job, and its `World` for each device that was asked for."""

    control: ControlChannel
    local_rank: int
    ranks_on_node: int
    key: tuple[int, Any]
    worlds: dict[str, World] = field(default_factory=dict)
    pinned: str = "auto"  # what `world(device=)` asked for
    latest: str = "auto"
    connected: set[str] = field(default_factory=set)  # the device types that have run a collective


_signals = _Signals()
_job: _Job | None = None


def world(device: str | torch.device | None = None, timeout: float | None = None) -> World:
    """Returns this process's rank and device. It starts the process group if need be, or adopts the script's.

    Args:
        device: A device type or a device, which later calls of `prepare` then use too. By default, the device in use,
            or else an accelerator that works, or else the CPU.
        timeout: The seconds that ranks wait for each other from now on. It starts at 1800.

    Returns:
        An object with `rank`, `size`, `local_rank`, `data_rank`, `data_size`, `device`, `is_main`, `barrier()`,
        `main_first()` and `should_stop()`.

    Example:
        if sw.world().is_main:
            print(f"training on {sw.world().size} ranks")
    """
    if device is None:
        return _world(_job.latest if _job and _job.key == _key() else "auto", timeout)
    world = _world(str(device).lower(), timeout)
    assert _job is not None
    _job.pinned = _job.latest
    return world


def current_world() -> World:
    """Returns `world()`, for the modules in which `world` is a variable."""
    return world()


def world_on(wanted: str, timeout: float | None) -> World:
    """Returns the world to train in, with its devices connected."""
    world = _world(wanted, timeout)
    assert _job is not None
    kind = world.device.type
    if world.size > 1 and kind != "cpu" and kind not in _job.connected and groups.backends().get(kind) != "gloo":
        world.control.barrier("prepare() or Accelerator()")  # unlike the device's collective, it names an absent rank
        groups.connect_devices(world.group, world.device)
        _job.connected.add(kind)
    return world


def was_told_to_stop() -> bool:
    """Whether `should_stop` has returned True in this process."""
    return _signals.announced


def _world(wanted: str, timeout: float | None) -> World:
    global _job
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not timeout > 0):
        raise ShardwrightError(f"timeout={timeout!r} is not valid.", "Use a number of seconds above 0.")
    if _job is None or _job.key != _key():
        if _job and _job.control.monitor:
            _job.control.monitor.close()
        _job = _join(wanted, timeout or DEFAULT_TIMEOUT)
    if timeout:
        _set_timeout(_job, timeout)
    wanted = _job.pinned if wanted == "auto" else wanted
    if wanted not in _job.worlds:
        _job.worlds[wanted] = _choose_world(_job, wanted)
    _job.latest = wanted
    return _job.worlds[wanted]


def _set_timeout(job: _Job, timeout: float) -> None:
    job.control.timeout, monitor = timeout, job.control.monitor
    if monitor and not timeout == monitor.timeout == monitor.backend_timeout:
        monitor.set_timeout(timeout)
        groups.set_timeout(job.control.group, timeout)
        groups.change_timeouts(timeout)


def world_alone(wanted: str, size: int | None = None) -> World:
    """Returns what `world` would, worked out without a process group or any exchange."""
    if _job and _job.key == _key():
        wanted = _job.pinned if wanted == "auto" else wanted
        launch = Launch(rank=_job.control.rank, size=_job.control.size, local_rank=_job.local_rank)
    else:
        launch = _adopted() if dist.is_initialized() else read_launch()
    local_rank = launch.rank if launch.local_rank is None else launch.local_rank
    choice = choose_device(wanted, local_rank)
    if choice.broken:
        warn(f"using the CPU, because {choice.reason}.")
    return World(
        rank=0 if size else launch.rank,
        size=size or launch.size,
        local_rank=local_rank,
        device=choice.device,
        local_size=_job.ranks_on_node if _job else local_rank + 1,  # without an exchange, the fewest there can be
        memory=capacity(choice.device),
    )


def world_rank() -> int:
    """Returns this process's rank, without starting anything."""
    return dist.get_rank() if dist.is_initialized() else read_launch().rank


def world_data_rank() -> int:
    """Returns this process's data rank, without starting anything."""
    return world_rank() // job_layout(world_size()).group_size


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else read_launch().size


def _key() -> tuple[int, Any]:
    """Returns a value that changes when the process forks, or the user ends the group or starts another."""
    return os.getpid(), dist.group.WORLD if dist.is_initialized() and dist.get_world_size() > 1 else None


def _adopted() -> Launch:
    told = os.environ.get("LOCAL_RANK", "")
    return Launch("the script", dist.get_rank(), dist.get_world_size(), int(told) if told.isdecimal() else None)


def _join(wanted: str, timeout: float) -> _Job:
    launch = _adopted() if dist.is_initialized() else read_launch()

    def local_rank(hosts: list[str]) -> int:
        return hosts[: launch.rank].count(hosts[launch.rank]) if launch.local_rank is None else launch.local_rank

    def device_type(hosts: list[str]) -> str:
        try:
            return choose_device(wanted, local_rank(hosts)).device.type
        except ShardwrightError:  # `_choose_world` raises it again, when the other ranks can hear
            return ""

    if launch.size > 1 and not dist.is_initialized():
        hosts = groups.start_group(launch, timeout, device_type)
    else:
        hosts = groups.adopt_group(launch, timeout)
    control = groups.open_control_channel(timeout, monitored=True)
    # A rank that exits must not break a connection that another is still making.
    control.barrier("the start of the job")
    return _Job(control, local_rank(hosts), hosts.count(hosts[launch.rank]), _key())


def _choose_world(job: _Job, wanted: str) -> World:
    control, place = job.control, "the choice of a device"
    with control.propagating_errors(place):
        choice = choose_device(wanted, job.local_rank)
        device = choice.device
        mine = (device.type, choice.reason, identity(device), capacity(device, job.ranks_on_node))
    kinds, reasons, identities, memories = zip(*control.gather(place, mine), strict=True)
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ShardwrightError(
                f"rank 0 chose the device {kinds[0]} ({reasons[0]}), but rank {rank} chose {kind} ({reasons[rank]}).",
                "Give every rank a working device of one type, or pass device='cpu' on all.",
            )
    if device.type != "cpu" and len(set(identities)) < control.size and groups.backends().get(device.type) != "gloo":
        rank = next(rank for rank, name in enumerate(identities) if identities.index(name) != rank)
        raise ShardwrightError(
            f"ranks {identities.index(identities[rank])} and {rank} would share one {device.type} device: "
            "there are more ranks on the node than devices for them.",
            "Start one rank for each visible device and name no device index, or pass device='cpu'.",
        )
    if choice.broken and control.rank == 0:
        warn(f"using the CPU, because {choice.reason}.")
    return World(
        rank=control.rank,
        size=control.size,
        local_rank=job.local_rank,
        device=device,
        local_size=job.ranks_on_node,
        memory=None if None in memories else min(memories),
        control=control,
    )
