"""What the trainers of sentence-transformers need. Their losses are modules that hold the model."""

from collections.abc import Callable
from typing import Any

from torch import nn

from shardwright._compat.patching import patched
from shardwright.engines.boundary import engine_of
from shardwright.engines.full_tensors import holds_shards
from shardwright.integrations.transformers.models import make_plain
from shardwright.integrations.transformers.setup import prepare_model
from shardwright.integrations.transformers.sharing import require_no_gathered_negatives
from shardwright.transforms.wrappers import unwrap

Method = Callable[..., Any]


def prepare_loss(trainer: Any, inner: Method, loss: Any, model: nn.Module) -> nn.Module:
    """The loss follows the model, which may wait on the host. Its other parts, such as a guide, need the device."""
    device, waiting = trainer.accelerator.device, set(model.modules())
    if isinstance(loss, nn.Module) and not engine_of(model):
        make_plain(loss, device)
    prepared = inner(loss, model)
    require_no_gathered_negatives(trainer, prepared)

    def place(part: nn.Module) -> None:
        if waiting.isdisjoint(part.modules()):
            part.to(device)
        elif part not in waiting:
            for child in part.children():
                place(child)

    place(prepared)
    return prepared


def override_model_in_loss(_trainer: Any, inner: Method, loss: nn.Module, model: nn.Module) -> nn.Module:
    """Keeps DDP's wrapper out of losses that replace the model's `forward`. The module itself is synchronized too."""
    return inner(loss, unwrap(model))


def evaluation_loop(trainer: Any, inner: Method, /, *args: Any, **kwargs: Any) -> Any:
    """An evaluator's batches are dealt out unevenly, unless the trainer is told that its weights are sharded."""
    if getattr(trainer, "evaluator", None) is None:
        return inner(*args, **kwargs)
    prepare_model(trainer)
    with patched(trainer, is_fsdp_enabled=holds_shards(trainer.model)):
        return inner(*args, **kwargs)
