"""The recipes' progress bar, and their last line: the peak of memory, as predicted and as measured.

Copy this file along with a recipe.
"""

import sys
import time

import psutil
import torch
from tqdm import tqdm

import shardwright as sw

LAYOUT = "step {n}/{total} |{bar:20}| {elapsed}<{remaining}{postfix}"


class Progress:
    """Every rank makes the same calls. The main one draws a bar on a terminal, and elsewhere prints it as lines.

    The ranks add up their tokens and wait for the device only at the first step, the last, and once in `every`.
    """

    def __init__(self, done, total, predicted, every=5):
        self.done, self.first, self.total, self.predicted, self.every = done, done, total, predicted, every
        self.here, self.began = sw.world(), time.perf_counter()
        self.on_accelerator = self.here.device.type != "cpu"
        self.tokens, self.seconds = 0, 0.0  # since the last report
        self.since = None  # when the clock was started, unless it is paused
        self.peak, self.bar = 0, None

    def count(self, tokens):
        """Call it before each forward pass, with this rank's tokens. A tensor stays on its device."""
        if self.since is None:
            if self.on_accelerator:
                torch.accelerator.reset_peak_memory_stats()
            self.since = time.perf_counter()
        self.tokens += tokens

    def step(self, loss):
        """Call it after each step of the optimizer."""
        self.done += 1
        if self.done % self.every == 0 or self.done in (self.first + 1, self.total):
            self.pause()
            rate = sw.mean(float(self.tokens) / self.seconds) * self.here.data_size
            self._draw(f"loss {sw.mean(loss):.3f}, {rate:,.0f} tokens/s")
            self.tokens, self.seconds = 0, 0.0
        elif self.bar is not None:
            self._draw(self.bar.postfix)

    def pause(self):
        """Leaves what follows, such as a save or an evaluation, out of the rate and the peak, until `count`."""
        if self.since is not None:
            if self.on_accelerator:
                torch.accelerator.synchronize()
                self.peak = max(self.peak, torch.accelerator.max_memory_allocated())
            self.seconds += time.perf_counter() - self.since
            self.since = None
        if self.bar is not None:
            self.bar.clear()

    def finish(self):
        """Prints both peaks, the measured one for the rank where it is highest."""
        self.pause()
        if self.bar is not None:
            self.bar.close()
        peak = max(sw.gather([self.peak if self.on_accelerator else resident_peak()])) / 2**20
        if self.done == self.first:
            measured = "none measured, since no step was left"
        elif self.on_accelerator:
            measured = f"{peak:,.0f} MiB measured"
        else:
            measured = f"{peak:,.0f} MiB resident (on a CPU, that includes Python, libraries, loading and saving)"
        if self.here.is_main:
            print(f"peak of a step on one rank: {self.predicted / 2**20:,.0f} MiB predicted, {measured}", flush=True)

    def _draw(self, note):
        if not self.here.is_main:
            return
        counts = {"total": self.total, "initial": self.first, "bar_format": LAYOUT, "postfix": note}
        if not sys.stdout.isatty():
            print(
                tqdm.format_meter(self.done, elapsed=time.perf_counter() - self.began, ascii=" #", **counts), flush=True
            )
            return
        if self.bar is None:
            self.bar = tqdm(file=sys.stdout, **counts)
            self.bar.start_t -= time.perf_counter() - self.began
        self.bar.n = self.done
        self.bar.set_postfix_str(note)


def resident_peak():
    """The most bytes that this process has had in memory. Torch does not count the CPU's tensors apart."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
