"""Timing that holds on a noisy machine: contenders take turns, and ratios are taken within a round."""

import contextlib
import math
import random
import statistics
import threading
import time

import torch


def synchronize():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def seconds(work, barrier=lambda: None):
    """Until the slowest rank has finished."""
    synchronize(), barrier()
    start = time.perf_counter()
    result = work()
    synchronize(), barrier()
    return time.perf_counter() - start, result


def in_turns(measures, rounds, warm_up=1, budget=math.inf):
    """Each measure's samples. The order changes every round, in the same way on all ranks.

    After three rounds, none starts once `budget` seconds have passed. Ranks would disagree on that, so it is for one.
    """
    samples, order, start = {name: [] for name in measures}, random.Random(0), time.monotonic()
    for number in range(warm_up + rounds):
        if number >= warm_up + 3 and time.monotonic() - start > budget:
            break
        for name in order.sample(list(measures), len(measures)):
            value = measures[name]()
            samples[name] += [value] * (number >= warm_up)
    return samples


def spread(values):
    low, middle, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    return {"median": middle, "low": low, "high": high}


def against(samples, baseline):
    return {
        name: {
            "seconds": spread(values),
            "ratio": spread([a / b for a, b in zip(values, samples[baseline], strict=True)]),
        }
        for name, values in samples.items()
    }


def private_bytes():
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))
    return 0


def host_peak(work):
    """The most private memory that the work adds, sampled every millisecond."""
    samples, done = [private_bytes()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(private_bytes())

    threading.Thread(target=sample, daemon=True).start()
    kept = work()
    samples.append(private_bytes())
    done.set()
    return max(samples) - samples[0], kept
