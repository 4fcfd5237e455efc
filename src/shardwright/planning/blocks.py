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
    """Their keys, in the model's order. No block is inside another."""
    modules = {key: module for key, module in survey.by_fqn.items() if key}
    weighted = {k for info in survey.tensors if info.kind == "parameter" for k in ancestors(info.fqn)[1:]}
    if options.blocks is not None:
        chosen = {key for wanted in options.blocks for key in _named(wanted, modules)}
    else:
        chosen = _declared(survey)
        # Ranks must call blocks in one order, which `find_unused` says that guessed ones may not be.
        if not options.find_unused:
            holding = {above for key in chosen for above in ancestors(key)}
            candidates = {key: modules[key] for key in modules if key in weighted}
            chosen |= _repeated(candidates, survey.by_fqn) - holding
            # A model that is nothing but single layers, as attributes, is taken for a container of them.
            chosen = chosen or _repeated(candidates, modules)
    chosen &= weighted
    return tuple(key for key in modules if key in chosen and chosen.isdisjoint(ancestors(key)[1:]))


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not isinstance(module, (nn.ParameterList, nn.ModuleDict))


def _named(wanted: str | type, modules: dict[str, nn.Module]) -> set[str]:
    if isinstance(wanted, type):
        keys = {key for key, module in modules.items() if isinstance(module, wanted)}
    else:
        keys = {key for key, module in modules.items() if type(module).__name__ == wanted} or select(wanted, modules)
    if not keys:
        names = {type(module).__name__ for module in modules.values()}
        raise no_match("blocks", getattr(wanted, "__name__", str(wanted)), names | modules.keys(), "no module")
    for key in sorted(keys):
        if not is_callable(modules[key]) and keys.isdisjoint(ancestors(key)[1:]):
            raise ShardwrightError(
                f"blocks: {display_path(key)} is a {type(modules[key]).__name__}, which is never called.",
                f"Name its members: blocks=['{key}.*'].",
            )
    return keys


def _declared(survey: Survey) -> set[str]:
    names = {name for module in survey.modules.values() for name in no_split_classes(module)}
    # Embeddings are listed too, to keep them on one device, but the model reads their weights from outside.
    listed = {key for key in survey.by_fqn if _is_member(key, survey.by_fqn)}
    return {key for key in listed if type(survey.by_fqn[key]).__name__ in names}


def _is_member(key: str, modules: dict[str, nn.Module]) -> bool:
    parent = modules.get(key.rpartition(".")[0])
    return bool(key) and (parent is None or isinstance(parent, (nn.ModuleList, nn.ModuleDict, nn.Sequential)))


def _repeated(modules: dict[str, nn.Module], parents: dict[str, nn.Module]) -> set[str]:
    """Modules with a sibling of their class, which are members of a container or have layers inside."""
    kinds = {key: (key.rpartition(".")[0], type(module)) for key, module in modules.items() if is_callable(module)}
    counts = Counter(kinds.values())
    repeated = {key for key, kind in kinds.items() if counts[kind] > 1}
    members = {key for key in repeated if _is_member(key, parents)}
    holding = {above for key in members for above in ancestors(key)}
    return members | {key for key in repeated - holding if child_table(modules[key])}
