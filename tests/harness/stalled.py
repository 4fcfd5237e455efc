"""For tests in which one rank waits in a collective that never completes."""

import threading
import time

import torch


def until_rank_0_has_raised(job, work):
    """Runs work that is going to wait for ever on a thread, so that this rank can still end the test."""

    def on_own_device():
        if job.device_type != "cpu":  # a new thread starts on device 0, whose stream FSDP would wait for
            torch.accelerator.set_device_index(job.device.index)
        work()

    threading.Thread(target=on_own_device, daemon=True).start()
    while not (job.folder / "raised").exists():
        time.sleep(0.05)
