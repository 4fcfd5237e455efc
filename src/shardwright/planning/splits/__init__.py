"""Decides which layers tensor parallelism splits, and how.

A *pair* is one or more *column* layers, whose outputs are split, and the *row* layer that takes what is computed from
those and sums its own output over the ranks. Pairs are observed on a double of the model, with no process group.
"""

from dataclasses import replace
from typing import Any

from torch import nn

from shardwright.distributed.sharding import Split
from shardwright.errors import ShardwrightError, listing
from shardwright.options import Options
from shardwright.paths import ancestors, display_path
from shardwright.planning.plan import ModelPlan, Region
from shardwright.planning.report import by_pattern
from shardwright.planning.splits.declared import COLUMNS, OTHER, ROWS, Declared
from shardwright.planning.splits.flow import Flow
from shardwright.planning.splits.layers import Layer, is_patched, storage_obstacle
from shardwright.planning.splits.pairs import Unsplittable, examined, find_pairs, undivided_heads
from shardwright.planning.splits.probing import Probe, on_the_host
from shardwright.planning.splits.trial import Differs, find_way
from shardwright.planning.tensor_info import TensorInfo


def plan_splits(model: ModelPlan, options: Options) -> None:
    """Fills in the plan's `styles`, `regions` and `unsplit`, and each tensor's `split`."""
    with on_the_host():
        _Planner(model, options).run()


def require_splits(models: list[ModelPlan], ranks: int) -> None:
    if not any(model.styles for model in models):
        reasons = [each for model in models for each in by_pattern(model.unsplit).items()]
        raise ShardwrightError(
            f"tensor_parallel={ranks} can split no layer of the model, so its ranks would all do the same work.",
            *(f"{listing(paths, limit=4)}: {reason}." for reason, paths in reasons),
            *(doubt for model in models for doubt in model.warnings if "tp_plan" in doubt),
            "Remove tensor_parallel, or use a size that divides the heads and the feed-forward width."
            if any("does not divide" in reason for reason, _ in reasons)
            else "Remove tensor_parallel.",
        )


class _Planner:
    def __init__(self, model: ModelPlan, options: Options) -> None:
        self.model, self.options, self.ranks = model, options, options.tensor_parallel
        self.modules = model.survey.by_fqn
        self.fqns = {module: fqn for fqn, module in self.modules.items()}
        self.declared, self.probe = Declared(self.modules), Probe(model)
        self.layers = self.probe.layers
        self.flows = {fqn: flow for flow in self.probe.flows for fqn in flow.calls}  # in which each module ran
        self.read = {fqn for flow in self.probe.flows for fqn in flow.read}
        self.params: dict[str, dict[str, TensorInfo]] = {}  # of each module
        for info in model.tensors:
            for owner, name in info.owners if info.kind == "parameter" else ():
                self.params.setdefault(self.fqns[owner], {})[name] = info
        self.reasons: dict[str, str] = {}
        self.failures: dict[Any, Unsplittable] = {}  # by the kind of pair, so that only one of each is searched in vain

    def run(self) -> None:
        for flow in self.probe.flows:
            for pair in find_pairs(flow):
                members = (*pair.columns, pair.row)
                if not any(self._is_split(fqn) for fqn in members):
                    try:
                        self._split_pair(pair, flow)
                    except Unsplittable as failure:
                        self._leave(members, str(failure))
        for fqn, style in self.declared.styles.items():
            if style in ("column_gathered", "row_scattered", "vocabulary") and not self._is_split(fqn):
                self._split_alone(fqn)
        self._explain_the_rest()
        self.model.warnings += self.declared.doubts

    def _is_split(self, fqn: str) -> bool:
        return (self.layers[fqn].base if fqn in self.layers else fqn) in self.model.styles

    def _leave(self, fqns: tuple[str, ...], reason: str) -> None:
        """The first reason stands, since a row that stays replicated is then tried as the next layer's column."""
        if self.reasons.keys().isdisjoint(fqns):
            self.reasons |= dict.fromkeys(fqns, reason)

    # Pairs

    def _split_pair(self, pair: Region, flow: Flow) -> None:
        columns, row = [self.layers[fqn] for fqn in pair.columns], self.layers[pair.row]
        declared = [self.declared.styles.get(layer.fqn) for layer in (*columns, row)]
        if self.declared.governs(pair.row) and not (set(declared[:-1]) <= set(COLUMNS) and declared[-1] in ROWS):
            if any(declared):
                self.declared.note_incomplete(pair.columns, pair.row)
            return
        for layer in (*columns, row):
            if obstacle := self._obstacle(layer.fqn, pair.owner):
                raise Unsplittable(obstacle)
            if any(len(info.owners) > 1 for info in self._params_in(layer.fqn)):
                raise Unsplittable("a weight of the pair is tied to another layer's")
        heads = undivided_heads(pair, flow, self.ranks)
        try:
            for width in (row.inputs, *(layer.outputs for layer in columns)):
                if width % self.ranks:
                    raise Unsplittable(f"{self.ranks} does not divide the width of {width}")
            way = self._way(examined(pair, flow), flow)
        except Unsplittable as failure:
            if heads:
                raise Unsplittable(f"{self.ranks} does not divide the number of heads or key heads, {heads}") from None
            if isinstance(failure, Differs) and set(declared) == {"column", "row"}:
                raise ShardwrightError(
                    f"the model's tp_plan splits {listing(map(display_path, pair.columns))} and "
                    f"{display_path(pair.row)}, which gives other numbers: {failure}.",
                    "Take these layers out of tp_plan, or make them 'colwise_gather_output' and 'rowwise_split_input'.",
                ) from None
            raise

        self.model.regions.append(way)
        for layer, sections in zip(columns, way.sections, strict=True):
            self._give(layer, "column", sections)
            for _, second in layer.adapters:
                self._give(replace(layer, base=second, is_transposed=False), "column", sections)
        self._give(row, "row", (row.inputs,))
        for first, _ in row.adapters:
            self._give(replace(row, base=first, is_transposed=False), "row", (row.inputs,))

    def _way(self, pair: Region, flow: Flow) -> Region:
        layers = [self.layers[fqn] for fqn in (*pair.columns, pair.row)]
        settings = vars(self.modules[pair.owner]).items()
        kind = (
            type(self.modules[pair.owner]),
            *((layer.fqn.removeprefix(pair.owner), layer.inputs, layer.outputs) for layer in layers),
            *((name, value) for name, value in settings if type(value) in (bool, int) and name != "layer_idx"),
        )
        if kind in self.failures:
            raise self.failures[kind]
        try:
            return find_way(pair, flow, self.ranks)
        except Unsplittable as failure:
            self.failures[kind] = failure
            raise

    def _give(self, layer: Layer, style: str, sections: tuple[int, ...]) -> None:
        self.model.styles[layer.base] = style
        if style == "column" and self.flows[layer.fqn].is_overwritten(layer.fqn):
            self.model.overwritten.add(layer.base)
        params = self.params[layer.base]
        params["weight"].split = Split(int((style in ROWS) != layer.is_transposed), sections)
        if "bias" in params and style in COLUMNS:
            params["bias"].split = Split(0, sections)

    # Layers that take and return whole tensors

    def _split_alone(self, fqn: str) -> None:
        """Splits a declared layer, and with it those that are tied to it, by the same rows."""
        base = self.layers[fqn].base if fqn in self.layers else fqn
        weight = self.params.get(base, {}).get("weight")
        if weight is None:
            return
        by_base = {layer.base: layer.fqn for layer in self.layers.values()}
        tied = [by_base.get(self.fqns[owner], self.fqns[owner]) for owner, _ in weight.owners]
        for each in tied:
            if obstacle := self._obstacle_alone(each, is_tied=len(tied) > 1):
                self.reasons |= dict.fromkeys(tied, f"it is tied to {display_path(each)}, which is replicated")
                self.reasons[each] = obstacle
                return
        for each in tied:
            style = self.declared.styles[each]
            if style == "vocabulary":
                self.model.styles[each], weight.split = style, Split(0, (weight.shape[0],))
            else:
                layer = self.layers[each]
                self._give(layer, style, (layer.outputs if style in COLUMNS else layer.inputs,))

    def _obstacle_alone(self, fqn: str, is_tied: bool) -> str:
        style, module = self.declared.styles.get(fqn), self.modules[fqn]
        if style == "vocabulary" and isinstance(module, nn.Embedding):
            size = module.num_embeddings
            if module.max_norm is not None or module.sparse or module.scale_grad_by_freq:
                return "an embedding with max_norm, sparse or scale_grad_by_freq is not split"
            if next(module.children(), None) is not None or len(self.params[fqn]) > 1:
                return "the embedding has other weights too"
        elif style in ("column_gathered", "row_scattered") and fqn in self.layers:
            layer = self.layers[fqn]
            size = layer.outputs if style in COLUMNS else layer.inputs
            if is_tied and (style in ROWS or layer.is_transposed):
                return "its weight is tied to another layer's"
            if self.options.chunked_loss and set(self.model.blocks).isdisjoint(ancestors(fqn)[1:]):
                return "chunked_loss computes with the whole head"
        else:
            return "the tp_plan does not split it"
        if size % self.ranks:
            return f"{self.ranks} does not divide its size of {size}"
        return self._obstacle(fqn, fqn)

    # What stays replicated

    def _params_in(self, fqn: str) -> list[TensorInfo]:
        inside = [self.fqns[module] for module in self.modules[fqn].modules()]
        return [info for each in inside for info in self.params.get(each, {}).values()]

    def _obstacle(self, fqn: str, owner: str) -> str:
        params = self._params_in(fqn)
        if obstacle := self.layers[fqn].obstacle if fqn in self.layers else storage_obstacle(params):
            return obstacle
        if any(info.fqn in self.read for info in params):
            return "the model reads its weight directly"
        if fqn not in self.flows:
            return "it did not run on made-up inputs"
        around = [each for each in ancestors(fqn) if owner in ancestors(each) and each in self.modules]
        if any(is_patched(self.modules[each]) for each in around):
            return "the script has replaced a forward around it"
        return ""

    def _explain_the_rest(self) -> None:
        for fqn, module in self.modules.items():
            if fqn in self.layers:
                if not self._is_split(fqn):
                    self.model.unsplit[fqn] = self.reasons.get(fqn) or self._why_no_pair(fqn)
            elif self.layers.keys().isdisjoint(ancestors(fqn)) and self._has_whole_matrix(fqn):
                is_embedding = isinstance(module, nn.Embedding)
                reason = "no tp_plan splits this embedding" if is_embedding else "its weights are in no linear layer"
                self.model.unsplit[fqn] = self.reasons.get(fqn, reason)

    def _has_whole_matrix(self, fqn: str) -> bool:
        return any(len(info.shape) > 1 and info.split is None for info in self.params.get(fqn, {}).values())

    def _why_no_pair(self, fqn: str) -> str:
        style = self.declared.styles.get(fqn)
        if style == OTHER:
            return f"the tp_plan's style {self.declared.names[fqn]!r} is not supported"
        if style is None and self.declared.governs(fqn):
            return "the tp_plan does not split it"
        pair = "pair that the tp_plan splits" if style else "attention or feed-forward pair"
        return self._obstacle(fqn, fqn) or f"it is in no {pair}"
