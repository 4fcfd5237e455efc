"""`fresh=`: the tensors that are initialized, and not read from the weights file."""

from dataclasses import dataclass, field

from shardwright.errors import ShardwrightError
from shardwright.loading.names import Names
from shardwright.paths import ancestors, display_path, fqn_of, no_match, select
from shardwright.planning.plan import Plan
from shardwright.planning.tensor_info import TensorInfo


@dataclass(kw_only=True)
class Fresh:
    """What the option names in one model."""

    patterns: tuple[str, ...]
    fqns: set[str] = field(default_factory=set)
    tensors: set[TensorInfo] = field(default_factory=set)
    tied: dict[TensorInfo, str] = field(default_factory=dict)  # a key of such a tensor that the option does not name

    def covers(self, fqn: str) -> bool:
        return not self.fqns.isdisjoint(ancestors(fqn))


def find_fresh(names: Names, patterns: tuple[str, ...]) -> Fresh:
    """A path may be spelled as in the model, or as it was before peft wrapped the model."""
    fresh = Fresh(patterns=patterns)
    if not patterns:
        return fresh
    nameable = _nameable(names)
    fresh.fqns = {fqn for pattern in patterns for fqn in select(pattern, nameable)}
    for info in names.survey.tensors:
        fqns = [fqn_of(path) for path in info.paths]
        unnamed = [fqn for fqn in fqns if not fresh.covers(fqn) and not fresh.covers(names.plain(fqn))]
        if len(unnamed) < len(fqns):
            fresh.tensors.add(info)
            if unnamed:
                fresh.tied[info] = unnamed[0]
    fresh.tensors |= {copy for copy, original in names.originals.items() if original in fresh.tensors}
    return fresh


def check_fresh(plan: Plan) -> None:
    """Refuses a path that names no tensor in any model of the call, or that would have no effect."""
    patterns = plan.options.fresh
    if not patterns or not plan.models:
        return
    models = [Names(model.survey) for model in plan.models]
    nameable = {fqn for names in models for fqn in _nameable(names)}
    for pattern in patterns:
        if not select(pattern, nameable):
            raise no_match("fresh", pattern, nameable)
    if plan.options.weights:
        return
    for names in models:
        if filled := [info.path for info in find_fresh(names, patterns).tensors if not info.tensor.is_meta]:
            raise ShardwrightError(
                f"fresh= keeps weights= from filling {display_path(min(filled))}, but no weights= is given.",
                "Pass weights=, or leave out fresh=. To initialize a loaded module again, call its reset_parameters().",
            )


def _nameable(names: Names) -> set[str]:
    """Returns the FQNs of the tensors and of the modules that hold any, in both spellings."""
    fqns = {fqn_of(path) for info in names.survey.tensors for path in info.paths}
    return {above for fqn in fqns | set(map(names.plain, fqns)) for above in ancestors(fqn)[:-1]}
