"""Decides which layers tensor parallelism splits, and how."""

from shardwright.distributed.sharding import Split
from shardwright.planning.plan import ModelPlan

_STYLES = {"colwise": "column", "rowwise": "row"}


def plan_splits(model: ModelPlan, ranks: int) -> None:
    """Fills in the plan's `styles` and each tensor's `split`."""
    declared = getattr(model.survey.root, "tp_plan", None) or {}
    for fqn in model.survey.by_fqn:
        pattern = ".".join("*" if part.isdecimal() else part for part in fqn.split("."))
        if style := _STYLES.get(declared.get(pattern, "")):
            model.styles[fqn] = style
    for info in model.tensors:
        layer, _, name = info.fqn.rpartition(".")
        if model.styles.get(layer) == "column":
            info.split = Split(0, (info.shape[0],))
        elif model.styles.get(layer) == "row" and name == "weight":
            info.split = Split(1, (info.shape[1],))
