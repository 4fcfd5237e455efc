"""`clip_grad_norm_`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.engines.boundary import engine_of
from shardwright.errors import ShardwrightError
from shardwright.options.values import positive
from shardwright.step import norms
from shardwright.step.gradients import state_of
from shardwright.step.window import Window, windows_of


def clip_grad_norm_(target: Any, max_norm: float) -> torch.Tensor | None:
    """Clips gradients by their norm over all ranks and shards. Every rank calls it.

    Args:
        target: A prepared model, several of them in a list, or a prepared optimizer.
        max_norm: The largest 2-norm that the gradients may have together.

    Returns:
        The norm before clipping. Before the last micro-batch of an accumulation window it does nothing, and returns
        None.

    Example:
        norm = sw.clip_grad_norm_(model, 1.0)
    """
    return clip_by_norm(target, positive("max_norm", max_norm), 2.0)


@torch.no_grad()
def clip_by_norm(target: Any, max_norm: float, order: float) -> torch.Tensor | None:
    infos = params_in(target)
    windows = finish_gradients(infos)
    if windows is None:
        return None
    if not infos:
        return torch.zeros(())
    norm = norms.global_norm(infos, infos[0].engine.mesh.device, order)
    norms.clip(infos, norm, max_norm)
    for window in windows:
        window.clipped_at(norm)
    return norm


def finish_gradients(infos: list[ParamInfo]) -> list[Window] | None:
    """Makes these gradients ready for the step, and returns their windows; None if the step is not due."""
    chosen, engines = set(infos), dict.fromkeys(info.engine for info in infos)
    windows: dict[Window, None] = {}
    for engine in engines:
        windows |= {each: None for each in windows_of(engine) if chosen.intersection(each.params_of(engine))}
    windows = dict.fromkeys(window for window in windows if window.is_gathering) or windows
    if not all(window.will_step for window in windows):
        return None
    for window in windows:
        window.finish_gradients()
    for engine in engines:
        if not state_of(engine).windows:
            state_of(engine).finish([info for info in infos if info.engine is engine])
    return list(windows)


def params_in(target: Any) -> list[ParamInfo]:
    if isinstance(target, nn.Module) and (engine := engine_of(target)):
        engine.changes.follow()
        return [info for info in (*engine.params, *engine.borrowed) if info not in engine.removed]
    if isinstance(target, nn.Module):
        target = target.parameters()
    elif isinstance(target, Optimizer):
        target = [param for group in target.param_groups for param in group["params"]]
    if isinstance(target, torch.Tensor) and (info := param_info_of(target)):
        return [info]
    if isinstance(target, (torch.Tensor, str)) or not isinstance(target, Iterable):
        raise ShardwrightError(
            f"clip_grad_norm_() was given a {type(target).__name__} that is not prepared.",
            "Pass a prepared model, a list of them, or a prepared optimizer.",
        )
    return list(dict.fromkeys(info for item in target for info in params_in(item)))
