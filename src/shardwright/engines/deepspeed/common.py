"""What the ZeRO stages share: the check that DeepSpeed can run here, and its config."""

import torch
import torch.distributed as dist

from shardwright._compat.deepspeed import Config, select_device
from shardwright.distributed.groups import backends, set_timeout
from shardwright.distributed.mesh import Mesh
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.partitioned import Partitioned
from shardwright.engines.zero_sizes import zero_sizes
from shardwright.errors import ShardwrightError

_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Zero(Partitioned):
    """The base class of DeepSpeed's engines, which shard over all ranks of the job."""

    @classmethod
    def check(cls, mesh: Mesh) -> None:
        with mesh.control.propagating_errors("prepare()"):
            try:
                select_device(mesh.device)
            except Exception as error:
                raise ShardwrightError(
                    f"DeepSpeed does not start on {mesh.device.type} ({type(error).__name__}: {error}).",
                    "Run `shardwright doctor`, or use engine='fsdp'.",
                ) from error
            if mesh.job.group is not dist.group.WORLD and mesh.device.type not in backends():
                raise ShardwrightError(
                    f"DeepSpeed uses the default process group, which has no backend for {mesh.device.type}.",
                    "Start the group with one, or leave starting it to prepare().",
                )

    def apply_timeout(self, group: dist.ProcessGroup) -> None:
        """Gives the job's timeout to a process group that DeepSpeed has started."""
        if self.mesh.job.size > 1:
            set_timeout(group, self.mesh.control.timeout)


def config_for(engine: Engine, infos: list[ParamInfo]) -> Config:
    """Returns DeepSpeed's config for these parameters. It does no casting, clipping or accumulation, which are ours."""
    zero = zero_sizes(infos, engine.capabilities.shards_params)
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
