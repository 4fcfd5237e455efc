"""Imports DeepSpeed quietly, holds it to our device, and builds its config."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright.distributed.groups import set_timeout
from shardwright.distributed.mesh import Mesh
from shardwright.engines.base import Engine, ParamInfo, patched
from shardwright.engines.partitioned import Partitioned
from shardwright.errors import ShardwrightError

_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_accelerators: dict[str, Any] = {}


@contextmanager
def variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class Zero(Partitioned):
    @classmethod
    def check(cls, mesh: Mesh) -> None:
        with mesh.control.propagating_errors("prepare()"):
            hold_to(mesh.device)
            if mesh.job.group is not torch.distributed.group.WORLD:
                raise ShardwrightError(
                    f"DeepSpeed uses the default process group, which has no backend for {mesh.device.type}.",
                    "Start the group with one, or leave starting it to prepare().",
                )


def hold_to(device: torch.device) -> None:
    """Left to itself, DeepSpeed picks a device by the vendor packages that it can import."""
    first = "deepspeed" not in sys.modules
    try:
        with variables(DS_ACCELERATOR=device.type):
            disabled = logging.root.manager.disable
            logging.disable(logging.WARNING)
            try:
                from deepspeed.accelerator import real_accelerator
            finally:
                logging.disable(disabled)
            now = real_accelerator.get_accelerator()
            _accelerators[now.device_name()] = now
            if now.device_name() != device.type:
                real_accelerator.ds_accelerator = _accelerators.get(device.type)
                try:
                    real_accelerator.get_accelerator()
                finally:
                    real_accelerator.ds_accelerator = real_accelerator.ds_accelerator or now
    except Exception as error:
        raise ShardwrightError(
            f"DeepSpeed does not start on {device.type} ({type(error).__name__}: {error}).",
            "Run `shardwright doctor`, or use engine='fsdp'.",
        ) from error
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    logger = logging.getLogger("DeepSpeed")
    if first or logger.level == logging.WARNING:
        logger.setLevel(logging.ERROR)


def config_for(engine: Engine, infos: list[ParamInfo]) -> dict[str, Any]:
    """Precision, clipping and accumulation are ours, so DeepSpeed is told to do none of them."""
    elements = sum(info.shape.numel() for info in infos)
    largest = max((info.shape.numel() for info in infos), default=0)
    bucket = max(min(elements, 1 << 25), 1 << 17) // 2 * 2  # its default takes gigabytes; a tiny one fails
    zero: dict[str, Any] = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if engine.capabilities.shards_params:
        zero |= {"stage3_prefetch_bucket_size": min(bucket, largest), "stage3_param_persistence_threshold": 0}
        zero |= {"stage3_max_reuse_distance": min(elements // 8, 10**9)}
    zero |= {**engine.options.tuning, "stage": engine.capabilities.stage}
    if engine.options.offload == "all":
        host = {"device": "cpu", "pin_memory": engine.mesh.device.type != "cpu"}
        zero |= {"offload_param": host, "offload_optimizer": host}
    dtypes = {info.dtype for info in infos if info.trains}
    dtype = _DTYPES[dtypes.pop() if len(dtypes) == 1 else torch.float32]
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,  # it would clip at 1.0
        "communication_data_type": dtype,
        "data_types": {"grad_accum_dtype": dtype},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }


@contextmanager
def starting(engine: Engine) -> Iterator[Any]:
    """Yields the `deepspeed` module, ready for our process group and device."""
    mesh = engine.mesh
    hold_to(mesh.device)
    import deepspeed

    assert mesh.job.group is not None
    place = {"LOCAL_RANK": str(mesh.device.index or 0), "RANK": str(mesh.job.rank), "WORLD_SIZE": str(mesh.job.size)}
    # Its shared-memory collectives for CPU ranks take over a minute to compile, and gloo does the same.
    with variables(**place), patched(sys.modules["deepspeed.comm.torch"], build_shm_op=lambda: None):
        deepspeed.init_distributed(dist_init_required=False, verbose=False)
        yield deepspeed


def initialize(deepspeed: Any, engine: Engine, module: nn.Module, infos: list[ParamInfo], config: Any) -> Any:
    trained = [info for info in infos if info.trains]
    groups = [{"params": [w.tensor for w in trained if w.dtype == d]} for d in dict.fromkeys(w.dtype for w in trained)]
    stand_in = torch.optim.SGD(groups, lr=0.0) if trained else None
    # The weights were compared already, and sent only if they differed.
    with patched(deepspeed.DeepSpeedEngine, _broadcast_model=lambda _: None):
        started = deepspeed.initialize(model=module, optimizer=stand_in, config=config, dist_init_required=False)[0]
    started.module_forward_pre_hook.remove()
    started.module_forward_post_hook.remove()
    if trained:
        started.optimizer.unregister_grad_acc_post_hooks()  # the end of the pass is ours to call
    if engine.mesh.job.size > 1:
        set_timeout(started.seq_data_parallel_group, engine.mesh.control.timeout)
    return started
