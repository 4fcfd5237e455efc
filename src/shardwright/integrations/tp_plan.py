"""Models that transformers splits as it loads them, as with `from_pretrained(tp_plan="auto")`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from shardwright.distributed.world import world_size
from shardwright.errors import ShardwrightError
from shardwright.imports import after_import

_tensor_parallel: Callable[[], int] | None = None


def leave_splitting_to_prepare(size: int | Callable[[], int]) -> None:
    """From now on, `from_pretrained` loads a model whole if it is asked for just the split that `prepare` will make.

    `size` is the job's `tensor_parallel`, or a function that finds it out when a model is loaded.
    """
    global _tensor_parallel
    if _tensor_parallel is None:
        if size == 1:
            return
        after_import("transformers.modeling_utils", _load_whole)
    _tensor_parallel = size if callable(size) else lambda: size


def _load_whole(modeling: ModuleType) -> None:
    distribute = getattr(modeling.PreTrainedModel, "prepare_distribute_model", None)
    if distribute is None:  # in older releases, and `require_not_split` then refuses the model
        return

    def unless_ours(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        return distribute.__func__(cls, None if _is_our_split(config) else config, *args, **kwargs)

    modeling.PreTrainedModel.prepare_distribute_model = classmethod(unless_ours)


def _is_our_split(config: Any) -> bool:
    size = getattr(config, "tp_size", None) or 1
    if size == 1 or isinstance(config.tp_plan, dict):
        return False
    if any((getattr(config, name, None) or 1) > 1 for name in ("pp_size", "ep_size")):
        return False
    ours = _tensor_parallel() if _tensor_parallel else 1
    return ours > 1 and size in (ours, world_size())  # transformers takes all ranks if it is given no size


def require_not_split(model: nn.Module) -> None:
    for module in model.modules():
        size = getattr(module, "tp_size", None) if hasattr(type(module), "supports_tp_plan") else None
        if size and size > 1:
            raise ShardwrightError(
                f"from_pretrained() has already split this {type(module).__name__} over {size} ranks.",
                f"Load it without tp_plan, tp_size and distributed_config, and pass tensor_parallel={size} instead.",
            )
