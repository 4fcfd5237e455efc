"""Finds a call of each block, by running the model's double."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright.distributed.device import CPU
from shardwright.planning.doubles.arithmetic import running
from shardwright.planning.doubles.model import Double
from shardwright.planning.doubles.probes import guesses
from shardwright.planning.plan import ModelPlan


@dataclass(frozen=True, kw_only=True)
class SampleCall:
    block: nn.Module  # of a double on the CPU, which is to be called inside `running`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def sample_calls(model: ModelPlan) -> dict[str, SampleCall]:
    """Returns the calls by the blocks' FQNs. A block that the model does not reach on made-up inputs is run alone."""
    double = Double(model, CPU, portable=True)
    blocks = {fqn: double.plan.survey.by_fqn[fqn] for fqn in model.blocks}
    calls = _calls_under(double.root, blocks)
    for fqn, block in blocks.items():
        if fqn not in calls:
            calls.update(_calls_under(block, {fqn: block}))
    return calls


def _calls_under(module: nn.Module, blocks: dict[str, nn.Module]) -> dict[str, SampleCall]:
    calls: dict[str, SampleCall] = {}

    def note(fqn: str, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls.setdefault(fqn, SampleCall(block=block, args=args, kwargs=kwargs, output=output))

    handles = [block.register_forward_hook(partial(note, fqn), with_kwargs=True) for fqn, block in blocks.items()]
    for inputs in guesses(module):
        args, kwargs = inputs.plain().on(CPU)
        try:
            with running(CPU), torch.no_grad():
                module(*args, **kwargs)
        except Exception:
            calls.clear()
        else:
            break
    for handle in handles:
        handle.remove()
    return calls
