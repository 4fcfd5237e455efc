"""Checks that all ranks made the same plan."""

from collections.abc import Sequence
from typing import Any

from shardwright.distributed.control import ControlChannel
from shardwright.errors import ShardwrightError
from shardwright.log import dtype_text
from shardwright.options import Options
from shardwright.options.schema import NAMES
from shardwright.paths import display_path
from shardwright.planning.plan import Plan

_OF_THIS_RANK = ("device", "timeout", "config", "weights")  # an index or a path may differ from node to node
_MODELS = "built different models", "Build the model in the same way on every rank before prepare()."
_KINDS = {
    "option": ("passed different options", "Pass the same options on every rank, and set the same variables."),
    "argument": ("passed different objects to prepare()", "Pass the same objects in the same order on every rank."),
    "optimizer": ("built different optimizers", "Give it the same groups on every rank, and build none from a set."),
}


def agree(plan: Plan, arguments: Sequence[str], optimizers: Sequence[Any], control: ControlChannel) -> None:
    """Raises on every rank, naming the first difference, unless all made the same plan."""
    if control.size == 1:
        return
    difference = control.first_difference("prepare()", _facts(plan, arguments, optimizers))
    if difference:
        rank, name, first, other = difference
        what, fix = _KINDS.get(name.split()[0], _MODELS)
        raise ShardwrightError(
            f"ranks 0 and {rank} {what}.",
            f"{name} is {first or 'absent'} on rank 0 and {other or 'absent'} on rank {rank}.",
            fix,
        )


def _facts(plan: Plan, arguments: Sequence[str], optimizers: Sequence[Any]) -> dict[str, str]:
    facts = _option_facts(plan.options)
    facts |= {f"argument {index}": text for index, text in enumerate(arguments)}
    names = {}
    for index, model in enumerate(plan.models):
        number = f" (of model {index + 1})" if index else ""
        for info in model.tensors:
            name = names[id(info.tensor)] = display_path(info.path) + number
            facts[name] = str(tuple(info.shape))
            if info.four_bit:
                facts[f"the format of {name}"] = str(info.four_bit)
            if info.split:
                facts[f"the split of {name}"] = str(info.split)
            facts[f"the dtype of {name}"] = dtype_text(info.dtype)
            facts[f"the role of {name}"] = "trained" if info.trains else f"a frozen {info.kind}"
            facts[f"the tie of {name}"] = f"to {info.paths[1:]}" if info.paths[1:] else "to nothing"
        facts |= {f"the class of {display_path(p)}{number}": type(m).__name__ for p, m in model.survey.modules.items()}
        facts[f"the list of blocks{number}"] = str(model.blocks)
        facts |= {f"the split of {display_path(region.row)}{number}": str(region) for region in model.regions}
    for index, optimizer in enumerate(optimizers):
        for position, group in enumerate(optimizer.param_groups):
            prefix = f"optimizer {index}, group {position},"
            facts |= {f"{prefix} {k}": repr(v) for k, v in group.items() if isinstance(v, (int, float, str))}
            for place, param in enumerate(group["params"]):
                facts[f"{prefix} weight {place}"] = names.get(
                    id(param), f"outside the model, of shape {tuple(param.shape)}"
                )
    facts["the engine"] = plan.capabilities.label
    return facts


def _option_facts(options: Options) -> dict[str, str]:
    facts = {f"option {name}": repr(getattr(options, name)) for name in NAMES if name not in _OF_THIS_RANK}
    return {**facts, "option weights": "given" if options.weights else "None"}
