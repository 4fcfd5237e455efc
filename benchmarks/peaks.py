"""The predicted peak of a step against the measured one, and the time that predicting takes."""

import importlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import shardwright as sw
from benchmarks import report

MIXED = {"precision": "bf16"}
CASES = {
    "Llama": ("llama", {}),
    "Llama, bf16, recomputed, `accumulate=2`": ("llama", {**MIXED, "activation_checkpointing": True, "accumulate": 2}),
    "Llama whose weights outweigh its activations": ("wide_llama", {}),
    "GPT-2, tied, `chunked_loss`": ("tied_gpt2", {"chunked_loss": True}),
    "LoRA on bf16, `accumulate=2`": ("lora", {**MIXED, "accumulate": 2}),
    "Mixtral": ("mixtral", {}),
    "ViT": ("vit", {}),
    "diffusion UNet, bf16": ("unet", MIXED),
}
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16"}
COMMANDS = {
    "--world-size 64 --activation-checkpointing": "on 64 GPUs",
    "--world-size 2 --lora 16 --4bit --activation-checkpointing": "as QLoRA",
}


def ratios(count, *engines):
    """For each model, the predicted peak over the measured one on each engine."""
    from harness import ENGINES, adamw
    from zoo import sized

    kind = sw.world().device.type
    if kind == "sim" and any(engine.startswith("zero") for engine in engines):
        importlib.import_module("simgpu.for_deepspeed")
    found = {}
    for label, (make, options) in list(CASES.items())[: int(count)]:
        for engine in engines:
            model, batch = getattr(sized, make)(1 if kind == "sim" else 8)
            predicted, measured = sized.predicted_and_measured(model, batch, adamw, **ENGINES[engine], **options)
            found.setdefault(label, {})[engine] = predicted / measured
            del model
    return found


def seconds_to_explain(flags, layers):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({**LLAMA_70B, "num_hidden_layers": layers}))
        command = [sys.executable, "-m", "shardwright", "explain", folder, "--batch", "2x4096", "--precision", "bf16"]
        start = time.perf_counter()
        subprocess.run([*command, *flags.split()], check=True, capture_output=True, timeout=300)
        return time.perf_counter() - start


def measure(run, ranks, tiny):
    needed = ("transformers", "diffusers", "peft", "bitsandbytes", "deepspeed", "fairscale", "pytest")
    if ranks == 1 or not all(map(importlib.util.find_spec, needed)):
        return {}
    engines = ["fsdp"] if tiny else ["ddp", "fsdp", "zero1", "zero2", "zero3", "fairscale1", "fairscale2"]
    name = "peaks.ratios" if torch.accelerator.device_count() else "simulated peaks.ratios"
    commands = dict(list(COMMANDS.items())[: 1 if tiny else None])
    return {
        "ratios": run(ranks, name, 1 if tiny else len(CASES), *engines),
        "seconds": {label: seconds_to_explain(flags, 2 if tiny else 80) for flags, label in commands.items()},
    }


def tables(found):
    engines = list(next(iter(found["ratios"].values())))
    rows = []
    for label, by_engine in found["ratios"].items():
        error = max(abs(ratio - 1) for ratio in by_engine.values())
        rows.append((label, *(f"{by_engine[name]:.2f}" for name in engines), f"error {report.verdict(error, 0.1)}"))
    times = [(label, f"{each:.0f} s", report.verdict(each, 20)) for label, each in found["seconds"].items()]
    return "\n".join(
        [
            report.table(("predicted peak over measured", *engines, "target"), rows),
            report.table(("`shardwright explain` of 70B with `--batch 2x4096`", "with its imports", "target"), times),
        ]
    )
