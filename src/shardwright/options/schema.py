"""The options, as one checked value."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch

from shardwright.errors import ShardwrightError, suggest
from shardwright.options import values


def _option(default: Any, check: values.Check) -> Any:
    return field(default=default, metadata={"check": values.optional(check) if default is None else check})


def _table(check: values.Check) -> Any:
    return field(default_factory=dict, hash=False, metadata={"check": values.by_path(check)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `prepare`, as one checked and frozen value. docs/options.md has the details.

    It lists and checks them. `prepare` itself takes them as keywords.

    Args:
        engine: "auto", "single", "ddp", "fsdp", "deepspeed" or "fairscale".
        zero_stage: 1 or 2 (the default), and for DeepSpeed also 3.
        device: "auto", a device type such as "cuda", or a device.
        precision: "auto", "fp32", the mixed "bf16" and "fp16", or "bf16-true" for 16-bit weights.
        dtypes: A dtype, or "keep", for the tensors under each attribute path. `*` is a wildcard.
        accumulate: The number of micro-batches whose gradients are averaged for one optimizer step.
        max_grad_norm: The global norm to which gradients are clipped before each step.
        hidden: "train" or "ignore", for each path to a module or tensor that is not registered on the model.
        weights: A file, a folder or a hub name, from which a model on the meta device is filled.
        fresh: The paths of modules or tensors that are initialized, and not read from `weights`.
        blocks: The classes, class names or paths of the modules that are gathered, checkpointed or compiled as one.
        shard_size: The number of ranks that split one copy of the model, for hybrid sharding. By default, all.
        context_parallel: The number of ranks that share one batch, and split its sequence.
        tensor_parallel: The number of ranks that share one batch, and split the layers that it runs through.
        offload: What is kept in host memory: "optimizer" or "all".
        reshard: After what FSDP frees gathered weights: "forward", "backward" or "step". "auto" goes by `example`.
        activation_checkpointing: Whether each block's activations are recomputed in the backward pass. With "auto",
            those of the fewest blocks that make `example` fit.
        chunked_loss: Whether a language model's output layer and loss run in chunks, so that whole logits never exist.
        compile: Whether each block goes through `torch.compile`.
        sync_batchnorm: Whether batch statistics span all ranks.
        find_unused: Whether some parameters are used only on some steps or ranks.
        shard_data: False for a dataset that already gives each rank its own samples.
        comm_hook: Compresses gradients, which changes the numbers: "fp16", "bf16" or "powersgd".
        audit: False for ranks whose weights are meant to differ.
        timeout: The seconds that ranks wait for each other. By default, 1800.
        config: The path of a config file: ours, accelerate's or DeepSpeed's.

    Example:
        options = sw.Options(engine="fsdp", precision="bf16")  # a mistyped name or value raises
    """

    engine: str = _option("auto", values.engine)
    zero_stage: int | None = _option(None, values.stage)
    device: str = _option("auto", values.device)
    precision: str = _option("auto", values.precision)
    dtypes: Mapping[str, torch.dtype | str] = _table(partial(values.dtype, also=("keep",)))
    accumulate: int = _option(1, values.count)
    max_grad_norm: float | None = _option(None, values.positive)
    hidden: Mapping[str, str] = _table(values.one_of("train", "ignore"))
    weights: str | None = _option(None, values.path)
    fresh: tuple[str, ...] = _option((), values.model_paths)
    blocks: tuple[str | type, ...] | None = _option(None, values.blocks)
    shard_size: int | None = _option(None, values.count)
    context_parallel: int = _option(1, values.group_size)
    tensor_parallel: int = _option(1, values.group_size)
    offload: str | None = _option(None, values.one_of("optimizer", "all"))
    reshard: str = _option("auto", values.one_of("auto", "forward", "backward", "step"))
    activation_checkpointing: bool | str = _option(False, values.flag_or_auto)
    chunked_loss: bool = _option(False, values.flag)
    compile: bool = _option(False, values.flag)
    sync_batchnorm: bool = _option(False, values.flag)
    find_unused: bool = _option(False, values.flag)
    shard_data: bool = _option(True, values.flag)
    comm_hook: str | None = _option(None, values.one_of("fp16", "bf16", "powersgd"))
    audit: bool = _option(True, values.flag)
    timeout: float | None = _option(None, values.seconds)
    config: str | None = _option(None, values.path)

    # DeepSpeed's own `zero_optimization` settings, from a config file. Not an argument.
    tuning: Mapping[str, Any] = field(default_factory=dict, init=False, hash=False, repr=False)
    # That file's `optimizer` and `scheduler`, as entries, which `Accelerator` can build. Not an argument either.
    sections: Mapping[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    # The sizes of accelerate's `ParallelismConfig`, if one was given. Nor is this.
    parallelism: Mapping[str, int] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __new__(cls, **settings: Any) -> "Options":
        for name in settings:
            require_known(name)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in NAMES:
            object.__setattr__(self, name, checked(name, getattr(self, name)))


_CHECKS: dict[str, values.Check] = {option.name: option.metadata["check"] for option in fields(Options) if option.init}
NAMES = tuple(_CHECKS)
# Not an option. It travels with them, since only the merged sources show whether anything asked for clipping.
CLIPS_BY_DEFAULT = "deepspeed_clips_by_default"
# Nor is this. It says that the caller decides later whether to build a DeepSpeed config's `sections`.
BUILDS_SECTIONS = "builds_sections"
STEP_OPTIONS = ("accumulate", "max_grad_norm")  # an optimizer may have its own
NORMALIZE_OPTIONS = (
    *("device", "precision", "dtypes", "hidden", "weights", "fresh"),
    *("blocks", "activation_checkpointing", "chunked_loss", "compile", "config"),
)

# What other libraries call the same thing, which no spelling distance would find.
_ELSEWHERE = {
    "mixed_precision": "precision",
    "gradient_accumulation_steps": "accumulate",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_clipping": "max_grad_norm",
    "ignore_mismatched_sizes": "fresh",
    "cp_size": "context_parallel",
    "sp_size": "context_parallel",
    "sequence_parallel": "context_parallel",
    "tp_size": "tensor_parallel",
    "strategy": "engine",
    "backend": "engine",
}


def require_known(name: str) -> None:
    if name not in _CHECKS:
        raise ShardwrightError(f"there is no option {name!r}.", suggest(_ELSEWHERE.get(name, name), NAMES))


def checked(name: str, value: Any) -> Any:
    require_known(name)
    return _CHECKS[name](name, value)
