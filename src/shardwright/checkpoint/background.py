"""Saves that go on while the loop does. There is at most one, and no failure goes unreported."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from shardwright._compat.exit_handlers import run_exit_handlers
from shardwright.distributed.control import ControlChannel
from shardwright.distributed.groups import open_control_channel
from shardwright.log import logger

_channels: dict[ControlChannel, ControlChannel] = {}
_pending: "_Saving | None" = None
_staging = torch.empty(0, dtype=torch.uint8, device="cpu")


class _Saving(Future[None]):
    reported = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        self.reported = True
        super().result()


def channel_beside(control: ControlChannel) -> ControlChannel:
    """Returns a channel for the thread, whose exchanges must not interleave with the loop's."""
    if control not in _channels:
        _channels[control] = open_control_channel(control.timeout)
    return _channels[control]


def copy_to_host(chunks: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns copies that the next step cannot change. Their buffer is kept, since fresh pages are slow."""
    global _staging
    sizes = [-(-chunk.nbytes // 16) * 16 for chunk in chunks.values()]
    if len(_staging) < sum(sizes):
        _staging = _staging.new_empty(0)  # first, so that the two never exist together
        _staging = _staging.new_empty(sum(sizes) + (1 << 20))
    return {
        name: place[: chunk.nbytes].view(chunk.dtype).view(chunk.shape).copy_(chunk)
        for (name, chunk), place in zip(chunks.items(), _staging[: sum(sizes)].split(sizes), strict=True)
    }


def start(work: Callable[[], None]) -> Future[None]:
    global _pending
    saving = _pending = _Saving()
    saving.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            logger.error("shardwright: a background save failed: %s", error)
            saving.set_exception(error)
        else:
            saving.set_result(None)

    # The last handler runs first, and those that end the job must know of a failure.
    atexit.unregister(_fail_at_exit)
    atexit.register(_fail_at_exit)
    threading.Thread(target=run, name="shardwright save", daemon=False).start()
    return saving


def wait() -> None:
    """Waits for the save in progress, and raises its failure unless the script has seen it."""
    global _pending
    saving, _pending = _pending, None
    if saving and not saving.reported:
        saving.result()


def _fail_at_exit() -> None:
    if _pending and _pending.done() and _pending.exception() and not _pending.reported:
        atexit.unregister(_fail_at_exit)
        exit_with(_pending.exception())


def exit_with(error: BaseException | None) -> None:
    """Ends the process with status 1, from an exit handler, where an exception would leave the status 0."""
    print(f"ShardwrightError: {error}", file=sys.stderr)
    sys.last_value = error  # as for an uncaught exception, after which no peer is waited for
    run_exit_handlers()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
