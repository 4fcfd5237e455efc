"""Puts the GPU cases in order, those first that only hardware can decide, and cuts them into parts."""

import re

from harness.gpus import GPU_ALONE

# Each topic's words, as they appear in a case's id. A case that matches none comes after these.
TOPICS = {
    "NCCL": r"test_check|\[.*\bNet\]|-Net-|gather|hybrid|batch_norm|comm_hook|rank_0_alone|sparse",
    "streams": r"stream|busy|race|background|_ema_|sync\b",
    "pinned memory and offload": r"pinned|offload|arrive_on_the_device",
    "cuDNN": r"(?i:recurrent|rnn|lstm|gru\b)|ConvNet|channels_last",
    "autocast and fp16": r"fp16|bf16|half_precision|autocast|grad_scaler",
    "fused and capturable optimizers": r"fused|capturable|own_implementations",
    "memory": r"memory|never_holds|on_its_way",
}
OTHER = "other"

# Allowances in seconds, which only decide where a part ends. New ranks must start CUDA and NCCL.
CASE, NEW_RANKS, SLOW = 1, 8, 30
PART = 350


def topic_of(item):
    return next((topic for topic, words in TOPICS.items() if re.search(words, item.nodeid)), OTHER)


def ranks_of(item):
    params = item.callspec.params
    if params.get("engine") == "single" or params["device"] == GPU_ALONE:
        return 1
    return getattr(item.function, "ranks", 2)


def allowance(item):
    if item.get_closest_marker("slow"):
        return SLOW
    return NEW_RANKS if getattr(item.function, "fresh", True) else CASE


def in_parts(items):
    """Returns lists of cases. Within a topic, several ranks come before one, since they show more."""
    topics = [*TOPICS, OTHER]
    parts, filled = [], PART
    for item in sorted(items, key=lambda item: (topics.index(topic_of(item)), ranks_of(item) == 1)):
        if filled + allowance(item) > PART:
            parts.append([])
            filled = 0
        parts[-1].append(item)
        filled += allowance(item)
    return parts
