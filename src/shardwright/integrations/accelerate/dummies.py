"""Builds the optimizer and the scheduler of a DeepSpeed config, for accelerate's `DummyOptim` and `DummyScheduler`.

The optimizer is torch's, with DeepSpeed's defaults. The scheduler is DeepSpeed's own class.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import DummyOptim, DummyScheduler
from torch.optim import Optimizer

from shardwright._compat.deepspeed import select_device
from shardwright.errors import ShardwrightError
from shardwright.options.deepspeed import leave_to_the_script
from shardwright.options.document import Entry
from shardwright.step.scheduler import is_scheduler

_IN_THE_SCRIPT = "Build the {0} in the script, and remove {0!r} from the config."


@dataclass
class Built:
    """What stands for the dummies of one `prepare`."""

    optimizers: dict[DummyOptim, Optimizer] = field(default_factory=dict)
    # Each with its dummy, if the script has one, and its optimizer.
    schedulers: list[tuple[DummyScheduler | None, Any, Optimizer]] = field(default_factory=list)


def build(things: Sequence[Any], sections: Mapping[str, Entry], device: torch.device, ranks: int) -> Built:
    """Builds what the dummies stand for. `ranks` is what accelerate divides a dummy's total number of steps by."""
    built = Built({thing: _optimizer(thing, sections) for thing in things if isinstance(thing, DummyOptim)})
    for dummy in (thing for thing in things if isinstance(thing, DummyScheduler)):
        optimizer = built.optimizers.get(dummy.optimizer, dummy.optimizer)
        if not isinstance(optimizer, Optimizer):
            raise ShardwrightError("a DummyScheduler came without its DummyOptim.", "Pass both to one prepare().")
        built.schedulers.append((dummy, _scheduler(dummy, optimizer, sections, device, ranks), optimizer))

    has_own_optimizer = any(isinstance(thing, Optimizer) for thing in things)
    if has_own_optimizer and "optimizer" in sections:
        leave_to_the_script("optimizer", sections["optimizer"])
    if "scheduler" in sections and not built.schedulers:
        if has_own_optimizer or any(map(is_scheduler, things)):
            leave_to_the_script("scheduler", sections["scheduler"])
        else:  # DeepSpeed builds it unasked
            built.schedulers = [
                (None, _from_config(sections["scheduler"], each, {}, device), each)
                for each in built.optimizers.values()
            ]
    return built


def as_json(value: Any) -> Any:
    """Returns a config's value, whose numbers and flags may still be text, as `json.load` would have given it."""
    if isinstance(value, dict):
        return {key: as_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_json(each) for each in value]
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value


def _params(section: Entry, automatic: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the section's `params`, with the script's values for those that are "auto"."""
    params = {}
    for name, entry in (section.section["params"].section if "params" in section.section else {}).items():
        if entry.text != "auto":
            params[name] = as_json(entry.plain)
        elif automatic.get(name) is not None:
            params[name] = automatic[name]
        else:
            raise entry.error(f'{entry.name} is "auto", and the script gives no value for it.', "Write a number.")
    return params


def _optimizer(dummy: DummyOptim, sections: Mapping[str, Entry]) -> Optimizer:
    if "optimizer" not in sections:
        raise ShardwrightError(
            "DummyOptim stands for the optimizer of a DeepSpeed config, and there is none.",
            "Build the optimizer in the script, or add an 'optimizer' to the config.",
        )
    section = sections["optimizer"]
    params = _params(section, {**dummy.kwargs, "lr": dummy.lr, "weight_decay": dummy.weight_decay})
    name = section.section["type"]
    classes = {key.lower(): kind for key, kind in vars(torch.optim).items() if isinstance(kind, type)}
    if name.text in ("adam", "adamw"):
        is_decoupled = params.pop("adam_w_mode", True) or name.text == "adamw"
        kind: Any = torch.optim.AdamW if is_decoupled else torch.optim.Adam
        if not params.pop("torch_adam", False):
            params.setdefault("weight_decay", 0.0)
        if params.get("bias_correction"):  # which torch's always does
            del params["bias_correction"]
        if "betas" in params:
            params["betas"] = tuple(params["betas"])
    elif name.text in classes and name.text != "muon":  # DeepSpeed's Muon is not torch's
        kind = classes[name.text]
    else:
        raise name.error(f"shardwright cannot build DeepSpeed's {name.value}.", _IN_THE_SCRIPT.format("optimizer"))
    return _construct(kind, dummy.params, params, section)


def _scheduler(
    dummy: DummyScheduler, optimizer: Optimizer, sections: Mapping[str, Entry], device: torch.device, ranks: int
) -> Any:
    if dummy.lr_scheduler_callable is not None:
        return dummy.lr_scheduler_callable(optimizer)
    if "scheduler" not in sections:
        raise ShardwrightError(
            "DummyScheduler stands for the scheduler of a DeepSpeed config, and there is none.",
            "Give it an lr_scheduler_callable, or add a 'scheduler' to the config.",
        )
    automatic = {
        "warmup_min_lr": 0,
        "warmup_max_lr": dummy.optimizer.lr if isinstance(dummy.optimizer, DummyOptim) else optimizer.defaults["lr"],
        "warmup_num_steps": max(dummy.warmup_num_steps, 1),
        "total_num_steps": dummy.total_num_steps and math.ceil(dummy.total_num_steps / ranks),
    }
    return _from_config(sections["scheduler"], optimizer, automatic, device)


def _from_config(section: Entry, optimizer: Optimizer, automatic: Mapping[str, Any], device: torch.device) -> Any:
    select_device(device)
    from deepspeed.runtime import lr_schedules

    name = section.section["type"]
    home = lr_schedules if name.value in lr_schedules.VALID_LR_SCHEDULES else torch.optim.lr_scheduler
    if not isinstance(kind := getattr(home, str(name.value), None), type):
        raise name.error(
            f"there is no scheduler {name.value!r}.", f"Use torch's, or {', '.join(lr_schedules.VALID_LR_SCHEDULES)}."
        )
    return _construct(kind, optimizer, _params(section, automatic), section)


def _construct(kind: Any, first: Any, params: dict[str, Any], section: Entry) -> Any:
    try:
        return kind(first, **params)
    except (TypeError, ValueError) as error:
        raise section.error(
            f"{kind.__name__} cannot be built from this {section.name} ({error}).", "Correct its params."
        ) from error
