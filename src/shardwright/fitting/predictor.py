"""Predicts the peak of a training step, for any way to run one model on one example."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch.optim import AdamW, Optimizer

from shardwright.engines.footprints import footprint_of
from shardwright.engines.footprints.base import Footprint, Load, Setting
from shardwright.fitting.examples import resized
from shardwright.paths import ancestors, display_path
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.choice import Chooser
from shardwright.planning.example import Example
from shardwright.planning.placement import groups_of
from shardwright.planning.plan import Memory, Peak
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.timeline import Event, Span, Temporaries, Timeline
from shardwright.tracing.optimizer import StepCost, cost_of
from shardwright.tracing.step import Tracer

if TYPE_CHECKING:
    from shardwright.transforms.proof import Unproved

MARGIN = 1.1  # times the peak, for fragmentation and the prediction's error


@dataclass(frozen=True, kw_only=True)
class Way:
    """The choices that bear on a step's memory."""

    capabilities: Capabilities
    recomputed: tuple[str, ...]
    reshard: Mapping[str, str]
    chunked_loss: bool
    offload: str | None
    accumulate: int
    context: int  # the ranks that split the sequence
    batch_size: int | None = None  # if it is not the example's
    ranks: int | None = None  # if they are not this job's


class Predictor:
    """`taken` is what the device holds already, for other models or other processes."""

    def __init__(
        self, chooser: Chooser, optimizers: Sequence[Optimizer], example: Example, taken: int, like_a_gpu: bool
    ) -> None:
        self.chooser, self.example, self.taken = chooser, example, taken
        (self.model,), self.options, world = chooser.models, chooser.options, chooser.world
        self.room = None if world.memory is None else world.memory - taken
        self.tracer = Tracer(self.model, self.options, world, like_a_gpu)
        self.timelines: dict[tuple[Any, ...], Timeline] = {}
        self.memories: dict[str, Memory] = {}
        self.groups: dict[Capabilities, dict[TensorInfo, str]] = {}
        self.estimates = dict.fromkeys([example.untraced] if example.untraced else [])  # an ordered set
        self.states: dict[TensorInfo, float] = {}  # bytes for each byte of weight, where they depend on its shape
        self.steps = self._trace_optimizers(optimizers, like_a_gpu)

    def _trace_optimizers(
        self, optimizers: Sequence[Optimizer], like_a_gpu: bool
    ) -> dict[TensorInfo, tuple[int, Temporaries]]:
        """Returns, for each weight that is stepped, the id of its parameter group and what stepping that takes."""
        infos = {id(info.tensor): info for info in self.model.tensors if info.requirements}
        if infos and not optimizers:
            optimizers = [AdamW([{"params": [info.tensor for info in infos.values()]}])]
        steps: dict[TensorInfo, tuple[int, Temporaries]] = {}
        for optimizer in optimizers:
            known: dict[int, StepCost | None] = {}  # groups that are elementwise and alike share one
            for group in optimizer.param_groups:
                members = [infos[id(param)] for param in group["params"] if id(param) in infos]
                if not members or (needs := members[0].requirements) is None:
                    continue
                if id(needs) not in known or not needs.elementwise:
                    known[id(needs)] = cost_of(optimizer, group, needs, self.tracer.device, like_a_gpu)
                if (cost := known[id(needs)]) is None:
                    self.estimates[f"{needs.name} needs real tensors, so its temporaries are left out"] = None
                    continue
                steps |= dict.fromkeys(members, (id(group), cost.temporaries))
                self.states |= {info: cost.state[info.shape] for info in members if info.shape in cost.state}
        return steps

    def timeline(self, way: Way) -> Timeline:
        key = way.recomputed, way.chunked_loss, way.batch_size, way.context
        if key not in self.timelines:
            example = self.example.batch if way.batch_size is None else resized(self.example.batch, way.batch_size)
            layouts = self._layouts() if way.context > 1 else {}
            self.timelines[key] = self.tracer.trace(example, way.recomputed, way.chunked_loss, way.context, layouts)
        return self.timelines[key]

    def _layouts(self) -> dict[str, Any]:
        """In `prepare` with `context_parallel`, the proof has found them."""
        return self.model.layouts or self._unproved.layouts

    @cached_property
    def _unproved(self) -> "Unproved":
        from shardwright.transforms.proof import Unproved

        return Unproved(self.model, self.example)

    @cached_property
    def can_split_sequence(self) -> bool:
        return bool(self.model.layouts) or self._unproved.would_pass(self.chooser.world)

    def memory(self, way: Way) -> Memory:
        key = repr(way)
        if key not in self.memories:
            self.memories[key] = self._memory(way)
        return self.memories[key]

    def _memory(self, way: Way) -> Memory:
        state, footprint = self._footprint(way)
        timeline, standing = self.timeline(way), state.weights + state.optimizer
        load = max(footprint.loads(timeline), key=lambda load: load.total)
        peak = Peak(self._describe(load.span), load.gradients, load.buffers, load.activations)
        step = Peak(
            "the optimizer's step", footprint.gradients, footprint.buffers, 0, self._step(way, state, footprint)
        )
        peak = max(peak, step, key=lambda each: each.added)
        activations = timeline.activations(footprint.gathers_narrowed)
        return replace(state, activations=activations, peak=standing + peak.added, at_peak=peak)

    def step_needs(self, way: Way) -> int:
        """Returns the least that the optimizer's step needs, which no batch size changes."""
        state, footprint = self._footprint(way)
        return state.total + self._step(way, state, footprint)

    def loads(self, way: Way) -> list[Load]:
        return list(self._footprint(way)[1].loads(self.timeline(way)))

    def shortfall(self, way: Way) -> int:
        """Returns the bytes that are missing for a step to fit with room to spare, which may be negative.

        To spare are the margin, and the outputs, which a loop may keep.
        """
        peak = self.memory(way).needed
        return -1 if self.room is None else int(peak * MARGIN) + self.timeline(way).outputs - self.room

    def _footprint(self, way: Way) -> tuple[Memory, Footprint]:
        capabilities = way.capabilities
        if capabilities not in self.groups:
            self.groups[capabilities] = groups_of(self.model, capabilities)
        state = self.chooser.memory(capabilities, way.ranks, way.offload)
        setting = Setting(
            model=self.model,
            options=self.options,
            shards=self.chooser.mesh(capabilities, way.ranks).shard.size,
            memory=state,
            groups=self.groups[capabilities],
            reshard=way.reshard,
            offload=way.offload,
            accumulate=way.accumulate,
        )
        footprint = footprint_of(capabilities, setting)
        is_uneven = capabilities.shards_optimizer and not capabilities.optim_sharding.cuts_tensors
        if (self.states or is_uneven) and not way.offload:
            stepped = [
                (info, info.requirements.state, n) for info, n in footprint.stepped().items() if info.requirements
            ]
            planned = sum(nbytes * ratio for _, ratio, nbytes in stepped)
            traced = sum(nbytes * self.states.get(info, ratio) for info, ratio, nbytes in stepped)
            state = replace(state, optimizer=int(traced if is_uneven else state.optimizer * traced / (planned or 1)))
        return state, footprint

    def _step(self, way: Way, state: Memory, footprint: Footprint) -> int:
        if way.offload:
            return state.step
        groups: dict[tuple[int, Temporaries], list[int]] = defaultdict(list)
        for info, nbytes in footprint.stepped().items():
            if info in self.steps:
                groups[self.steps[info]].append(nbytes)
        return state.step + max((each.of(sizes) for (_, each), sizes in groups.items()), default=0)

    def _describe(self, span: Span) -> str:
        if span.event in (Event.LOSS, Event.BACKWARD):
            return "the loss and its gradient"
        if span.event in (Event.START, Event.END):
            return f"the {'start of the forward' if span.event is Event.START else 'end of the backward'} pass"
        fqn = span.weight.fqn.rpartition(".")[0] if span.weight else span.fqn
        fqn = next((above for above in ancestors(fqn) if above in self.model.blocks), fqn)
        return f"the {'backward' if span.in_backward else 'forward'} pass, at {display_path(fqn)}"
