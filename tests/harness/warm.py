"""What the parent of all ranks imports once. Nothing here may start a thread or touch a device."""

import contextlib
import importlib
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
# A library that asks on import whether there is a GPU would otherwise start CUDA, which no fork could then use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch

for name in (
    *("shardwright.pipeline", "shardwright.engines.fsdp", "shardwright.checkpoint.save"),
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "pytest", "shardwright"),
    *("transformers.models.llama.modeling_llama", "transformers.trainer", "peft", "fairscale"),
):
    with contextlib.suppress(Exception):  # a library that is broken fails the tests that use it, and no others
        importlib.import_module(name)
if not torch.backends.cuda.is_built():
    with contextlib.suppress(ImportError):
        os.environ["DS_ACCELERATOR"] = "cpu"
        importlib.import_module("deepspeed")
        importlib.import_module("torch._inductor.compile_fx")  # seconds of each rank's first DeepSpeed engine
    del os.environ["DS_ACCELERATOR"]


def add_devices(device):
    torch.set_num_threads(1)
    if device == "sim":
        importlib.import_module("simgpu")
        with contextlib.suppress(ImportError):
            importlib.import_module("simgpu.for_deepspeed")
    if device == "cuda":  # the oracle runs on the CPU, in full fp32
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
