"""Activation checkpointing. A block is recomputed from the state that its forward saw, and leaves no trace."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.layers import is_deepspeed_counter
from shardwright._compat.modules import (
    buffer_table,
    non_persistent_names,
)
from shardwright._compat.pretrained import replace_checkpoint_function
from shardwright._compat.tensors import version_of
from shardwright.nested import tensors_in
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.override import Override

_SCALARS = (bool, int, float)


def checkpoint_blocks(model: ModelPlan) -> None:
    """Has the plan's blocks free their activations and compute them again in the backward pass."""
    by_fqn, others = model.survey.by_fqn, set(model.blocks) - set(model.recomputed)
    spared = frozenset(inner for fqn in others for inner in by_fqn[fqn].modules())
    for module in model.survey.modules.values():
        # A transformers block must also stop filling its cache, or the recomputation would fill it twice.
        if getattr(type(module), "supports_gradient_checkpointing", False) and not _checkpoints_itself(module):
            enable = getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable
            enable({"use_reentrant": False})  # type: ignore[operator]
            for inner in module.modules():
                replace_checkpoint_function(inner, partial(_unless_spared, spared, inner))
    for block in (by_fqn[fqn] for fqn in model.recomputed):
        if not _checkpoints_itself(block) and not isinstance(vars(block).get("forward"), _Checkpointed):
            _Checkpointed(block, "forward")


def _checkpoints_itself(module: nn.Module) -> bool:
    names = ("gradient_checkpointing", "activation_checkpointing")
    return any(vars(inner).get(name) is True for inner in module.modules() for name in names)


class _Checkpointed(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # No bound method, which the compiler would look up again by name after a graph break, and find us.
        forward = self.earlier or partial(type(self.module).forward, self.module)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return _recomputed(self.module, forward, *args, **kwargs)


def _unless_spared(
    spared: frozenset[nn.Module], owner: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if spared and _module_of(function, owner) in spared:
        return function(*args, **kwargs)
    return _recomputed(owner, function, *args, **kwargs)


def _module_of(function: Callable[..., Any], owner: nn.Module) -> nn.Module:
    module = getattr(getattr(function, "func", function), "__self__", function)
    return module if isinstance(module, nn.Module) else owner


def _recomputed(owner: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    if torch.compiler.is_compiling():  # which traces the block once, and replays no side effect
        context_fn = getattr(owner, "_shardwright_context_fn", None)  # under tensor parallelism
        settings = {"context_fn": context_fn} if context_fn else {}
        return checkpoint(lambda *given: function(*given, **kwargs), *args, use_reentrant=False, **settings)
    # torch keeps the random state of the devices that positional arguments are on, so keywords are shown to it too.
    count, arguments = len(args), (*args, *tensors_in(kwargs))

    def run(*given: Any) -> Any:
        return function(*given[:count], **kwargs)

    rewind = _Rewind(_module_of(function, owner))
    output = checkpoint(run, *arguments, use_reentrant=False, context_fn=lambda: (nullcontext(), rewind))
    rewind.drop_caches()
    torch.clear_autocast_cache()  # or its 16-bit copies of all blocks' weights would stay until the model returns
    return output


class _Rewind:
    """Inside it, a block's buffers and plain numbers are as they were when this was made.

    Batch norm must not count a batch twice, and spectral norm must repeat its power iteration, not go on with it.
    """

    def __init__(self, block: nn.Module) -> None:
        self.before = {module: (_copies(buffer_table(module)), _scalars(module)) for module in block.modules()}
        self.caches = {
            (module, name): (value, version_of(value))
            for module in self.before
            for name in non_persistent_names(module)
            if (value := buffer_table(module).get(name)) is not None and not value.is_inference()
        }
        self.after: dict[nn.Module, tuple[dict[str, torch.Tensor | None], dict[str, Any]]] = {}

    def drop_caches(self) -> None:
        """Lets go of the copies of non-persistent buffers that the forward has left alone, which can be large."""
        for (module, name), (value, version) in self.caches.items():
            if buffer_table(module).get(name) is value and version_of(value) == version:
                del self.before[module][0][name]
        self.caches = {}

    def __enter__(self) -> None:
        self.after = {module: (dict(buffer_table(module)), _scalars(module)) for module in self.before}
        for module, (buffers, scalars) in self.before.items():
            buffer_table(module).update(_copies(buffers))  # a second backward pass rewinds again
            vars(module).update(scalars)

    def __exit__(self, *_: object) -> None:
        for module, (buffers, scalars) in self.after.items():
            buffer_table(module).update(buffers)
            vars(module).update(scalars)


def _copies(buffers: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
    return {name: None if value is None else value.clone() for name, value in buffers.items()}


def _scalars(module: nn.Module) -> dict[str, Any]:
    """Returns the module's plain numbers, without the counters that an engine keeps on it for its backward pass."""
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) in _SCALARS and not is_deepspeed_counter(name)
    }
