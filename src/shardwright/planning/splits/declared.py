"""Reads a model's `tp_plan`: patterns of FQNs, each with one of transformers' style names or one of torch's styles."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from shardwright.errors import listing, suggest
from shardwright.paths import ancestors, display_path, join

COLUMNS = ("column", "column_gathered")
ROWS = ("row", "row_scattered")
OTHER = "other"  # a style for what is no linear layer or embedding, or one that we lack

_STYLES = {
    **dict.fromkeys(["colwise", "unit_colwise", "packed_colwise", "local_colwise"], "column"),
    **dict.fromkeys(["rowwise", "unit_rowwise", "packed_rowwise", "local_rowwise"], "row"),
    **dict.fromkeys(["colwise_gather_output", "colwise_rep"], "column_gathered"),
    **dict.fromkeys(["rowwise_split_input", "rowwise_rep"], "row_scattered"),
    "embedding_rowwise": "vocabulary",
}


class Declared:
    """What the outermost plans say. Those of transformers include the plans of the models inside."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.styles: dict[str, str] = {}  # by FQN
        self.names: dict[str, str] = {}  # of the same styles, as the plan spells them
        self.complete: set[str] = set()  # the modules whose plans name pairs, so that we look for no others
        self.doubts: list[str] = []  # about the script's own plans; transformers' name parts that a model may lack
        self.own: set[str] = set()  # the modules that have such a plan
        self.has_incomplete_pair = False
        planned: set[str] = set()
        for fqn, module in modules.items():
            if planned.isdisjoint(ancestors(fqn)) and (plan := _plan_of(module)):
                planned.add(fqn)
                if not isinstance(inspect.getattr_static(module, "tp_plan"), property):
                    self.own.add(fqn)
                for pattern, style in plan.items():
                    self._add(fqn, pattern, style, modules)

    def governs(self, fqn: str) -> bool:
        return not self.complete.isdisjoint(ancestors(fqn))

    def note_incomplete(self, columns: tuple[str, ...], row: str) -> None:
        """Warns of the first pair of which a plan names only some layers, or some in the wrong role."""
        is_whole = all(self.styles.get(fqn) not in ("column", "row") for fqn in (*columns, row))
        if not (is_whole or self.has_incomplete_pair or self.own.isdisjoint(ancestors(row))):
            self.has_incomplete_pair = True
            self.doubts.append(
                f"the tp_plan does not name a whole pair, which stays replicated. Make "
                f"{listing(map(display_path, columns))} 'colwise' and {display_path(row)} 'rowwise', or delete the "
                "tp_plan so that pairs are found by structure."
            )

    def _add(self, owner: str, pattern: str, style: Any, modules: dict[str, nn.Module]) -> None:
        regex = re.compile("[^.]*".join(map(re.escape, join(owner, pattern).split("*"))))
        name = style if isinstance(style, str) else _name_of(style)
        ours = _STYLES.get(name, OTHER)
        matched = list(filter(regex.fullmatch, modules))
        if owner in self.own:
            self._check(pattern, style, name, matched, modules)
        for fqn in matched:
            is_embedding = isinstance(modules[fqn], nn.Embedding)
            self.styles[fqn], self.names[fqn] = "vocabulary" if is_embedding and ours in ROWS else ours, name
            if self.styles[fqn] in ("column", *ROWS):
                self.complete.add(owner)

    def _check(self, pattern: str, style: Any, name: str, matched: list[str], modules: dict[str, nn.Module]) -> None:
        if not matched:
            self.doubts.append(
                f"the tp_plan's {pattern!r} matches no module. {suggest(pattern, filter(None, modules))}"
            )
        elif name not in _STYLES and name != "replicated_with_grad_allreduce":  # which is done without being asked for
            self.doubts.append(f"the tp_plan's style {name!r} for {pattern!r} is not supported, and has no effect.")
        elif any(each.is_shard() and each.dim != -1 for each in _layouts_of(style)):
            self.doubts.append(f"the tp_plan splits activations at {pattern!r} by token, but they stay whole here.")


def _layouts_of(style: Any) -> tuple[Any, ...]:
    return () if isinstance(style, str) else (*style.input_layouts, *style.output_layouts)


def _plan_of(module: nn.Module) -> Mapping[str, Any] | None:
    """peft's wrappers answer for the model inside them, whose FQNs are other ones, so `getattr` is not asked first."""
    if inspect.getattr_static(module, "tp_plan", None) is None:
        return None
    plan = getattr(module, "tp_plan", None)
    return plan if isinstance(plan, Mapping) else None


def _name_of(style: Any) -> str:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    if isinstance(style, ColwiseParallel):
        return "colwise_gather_output" if style.output_layouts[0].is_replicate() else "colwise"
    if isinstance(style, RowwiseParallel):
        return "rowwise_split_input" if style.input_layouts[0].is_replicate() else "rowwise"
    return type(style).__name__
