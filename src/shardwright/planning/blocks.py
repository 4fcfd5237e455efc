"""Finds the blocks: the modules that are gathered, checkpointed or compiled as a unit."""

from collections import Counter

from torch import nn

from shardwright._compat.modules import (
    child_table,
)
from shardwright._compat.pretrained import (
    no_split_classes,
)
from shardwright.errors import ShardwrightError
from shardwright.options import Options
from shardwright.paths import ancestors, display_path, no_match, select
from shardwright.planning.survey import Survey


def find_blocks(survey: Survey, options: Options) -> tuple[str, ...]:
    """Returns the blocks' FQNs, in the model's order. No block is inside another."""
    modules = {fqn: module for fqn, module in survey.by_fqn.items() if fqn}
    weighted = {k for info in survey.tensors if info.kind == "parameter" for k in ancestors(info.fqn)[1:]}
    if options.blocks is not None:
        chosen = {fqn for wanted in options.blocks for fqn in _named(wanted, modules)}
    else:
        chosen = _declared(survey)
        holding = {above for fqn in chosen for above in ancestors(fqn)}
        candidates = {fqn: modules[fqn] for fqn in modules if fqn in weighted}
        chosen |= _repeated(candidates, survey.by_fqn) - holding
        # A model that is nothing but single layers, as attributes, is taken for a container of them.
        chosen = chosen or _repeated(candidates, modules)
    chosen &= weighted
    return tuple(fqn for fqn in modules if fqn in chosen and chosen.isdisjoint(ancestors(fqn)[1:]))


def is_callable(module: nn.Module) -> bool:
    """Whether the module has a forward of its own, unlike a container."""
    return type(module).forward is not nn.Module.forward and not isinstance(module, (nn.ParameterList, nn.ModuleDict))


def _named(wanted: str | type, modules: dict[str, nn.Module]) -> set[str]:
    if isinstance(wanted, type):
        fqns = {fqn for fqn, module in modules.items() if isinstance(module, wanted)}
    else:
        fqns = {fqn for fqn, module in modules.items() if type(module).__name__ == wanted} or select(wanted, modules)
    if not fqns:
        names = {type(module).__name__ for module in modules.values()}
        raise no_match("blocks", getattr(wanted, "__name__", str(wanted)), names | modules.keys(), "no module")
    for fqn in sorted(fqns):
        if not is_callable(modules[fqn]) and fqns.isdisjoint(ancestors(fqn)[1:]):
            raise ShardwrightError(
                f"blocks: {display_path(fqn)} is a {type(modules[fqn]).__name__}, which is never called.",
                f"Name its members: blocks=['{fqn}.*'].",
            )
    return fqns


def _declared(survey: Survey) -> set[str]:
    names = {name for module in survey.modules.values() for name in no_split_classes(module)}
    # Embeddings are listed too, to keep them on one device, but the model reads their weights from outside.
    listed = {fqn for fqn in survey.by_fqn if _is_member(fqn, survey.by_fqn)}
    return {fqn for fqn in listed if type(survey.by_fqn[fqn]).__name__ in names}


def _is_member(fqn: str, modules: dict[str, nn.Module]) -> bool:
    parent = modules.get(fqn.rpartition(".")[0])
    return bool(fqn) and (parent is None or isinstance(parent, (nn.ModuleList, nn.ModuleDict, nn.Sequential)))


def _repeated(modules: dict[str, nn.Module], parents: dict[str, nn.Module]) -> set[str]:
    """Modules with a sibling of their class, which are members of a container or have layers inside."""
    kinds = {fqn: (fqn.rpartition(".")[0], type(module)) for fqn, module in modules.items() if is_callable(module)}
    counts = Counter(kinds.values())
    repeated = {fqn for fqn, kind in kinds.items() if counts[kind] > 1}
    members = {fqn for fqn in repeated if _is_member(fqn, parents)}
    holding = {above for fqn in members for above in ancestors(fqn)}
    return members | {fqn for fqn in repeated - holding if child_table(modules[fqn])}
