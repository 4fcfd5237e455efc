"""Under context or tensor parallelism, a Trainer sees each batch group as one data-parallel process.

Its accelerator shows no `parallelism_config`, so neither Trainer nor TRL shifts labels, drops masks or divides counts.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from shardwright._compat.patching import patched
from shardwright.errors import ShardwrightError
from shardwright.integrations.accelerate.state import StateAmong
from shardwright.options import Options

Method = Callable[..., Any]
# The arguments of TRL's trainers that gather samples from all ranks, and take their own back by the rank's number.
_OF_ONLINE_TRAINERS = ("num_generations", "use_vllm")


def among_groups(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a method with `args.world_size` and `args.process_index` counting batch groups.

    Elsewhere they count ranks, since they also say who writes which file.
    """
    mesh = trainer.accelerator.mesh
    if mesh.batch.size == 1:
        return inner(*args, **kwargs)
    with patched(trainer.args, distributed_state=StateAmong(mesh.data)):
        return inner(*args, **kwargs)


def store_flos(trainer: Any, inner: Method) -> None:
    """Trainer sums the ranks' operations, and each has counted its group's whole batch."""
    if trainer.args.parallel_mode == ParallelMode.DISTRIBUTED:
        trainer.current_flos /= trainer.accelerator.mesh.batch.size
    inner()


def require_offline(trainer: Any, arguments: TrainingArguments, options: Options) -> None:
    name = "context_parallel" if options.context_parallel > 1 else "tensor_parallel"
    if getattr(options, name) > 1 and any(hasattr(arguments, each) for each in _OF_ONLINE_TRAINERS):
        raise ShardwrightError(
            f"{type(trainer).__name__} cannot run with {name}={getattr(options, name)}: it generates on each rank, and "
            "deals out the completions by rank, but ranks that share a batch need the same ones.",
            f"Remove {name}. With engine='fsdp' alone its models are sharded too.",
        )


def require_no_gathered_negatives(trainer: Any, loss: nn.Module) -> None:
    is_gathered = any(getattr(part, "gather_across_devices", False) for part in loss.modules())
    if is_gathered and trainer.accelerator.mesh.batch.size > 1:
        raise ShardwrightError(
            f"{type(loss).__name__} has gather_across_devices=True, and under context_parallel or tensor_parallel it "
            "would take a batch's copies for negatives.",
            "Turn gather_across_devices off, or remove that option.",
        )
