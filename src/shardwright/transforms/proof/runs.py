"""One forward and backward pass of a double, whole or split, and what is kept of it to compare."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright._compat.dispatch import Operator
from shardwright.distributed.device import CPU
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.sharding import Split
from shardwright.nested import is_dtensor, map_tensors, tensors_in
from shardwright.paths import ancestors
from shardwright.planning.doubles import Double, running
from shardwright.planning.doubles.arithmetic import Arithmetic
from shardwright.planning.doubles.probes import Probe
from shardwright.planning.plan import ModelPlan
from shardwright.planning.splits.local import local_part
from shardwright.transforms.chunked_loss import chunk_loss
from shardwright.transforms.context_parallel import split_sequence
from shardwright.transforms.context_parallel.collectives import Ranks
from shardwright.transforms.context_parallel.layout import Layout
from shardwright.transforms.context_parallel.split_tensor import joined
from shardwright.transforms.proof.lockstep import Lockstep
from shardwright.transforms.proof.observation import Setting, pass_on
from shardwright.transforms.tensor_parallel import split_double

aten = torch.ops.aten
_SKETCH_COLUMNS = 4
_PLAIN = ("Tensor", "AsyncCollectiveTensor")  # the classes that can be read without a collective
_CLOSE_CALL = 1e-4  # the gap between two scores, relative to them, that rounding may close


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What is run twice."""

    model: ModelPlan
    entry: str  # the FQN of the module that is called
    probe: Probe
    portable: bool
    left_out: Mapping[str, Any]  # blocks that pass their input on, each with an output like its own
    layouts: Mapping[str, Layout]  # of the blocks whose sequence is split
    splits_layers: bool
    chunked_loss: bool
    backward: bool = True
    settings: Mapping[Setting, int] = field(default_factory=dict)  # the double's values, where they are others
    seed: int = 0


class Crossing(NamedTuple):
    """A tensor on its way into or out of a module."""

    fqn: str
    leaves: bool
    earlier: int  # how many such crossings came before


@dataclass(kw_only=True)
class Results:
    """All tensors are on the CPU, and all tables in the order of the run."""

    outputs: list[torch.Tensor] = field(default_factory=list)
    blocks: dict[Crossing, list[torch.Tensor]] = field(default_factory=dict)  # their whole outputs
    crossings: dict[Crossing, torch.Tensor] = field(default_factory=dict)  # this rank's part of the first tensor
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # sketches of this rank's parts, by FQN
    input_gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    has_close_call: bool = False  # a choice, as a router's, that rounding may change


class Run:
    """With `peers` it runs split: over the real ranks in lockstep, or over stand-ins. Otherwise it runs whole."""

    def __init__(self, trial: Trial, mesh: Mesh, peers: Lockstep | Ranks | None = None) -> None:
        self.trial, self.mesh, self.peers, self.is_split = trial, mesh, peers, peers is not None
        self.results = Results()
        self.mode = _Mode(self.results, peers if isinstance(peers, Lockstep) else None)
        self.stack: list[str] = []  # the modules whose forward has begun, and after a failure still has
        self.counts: dict[tuple[str, bool], int] = {}
        self.block_outputs: dict[Crossing, Any] = {}
        self.leaves: dict[str, torch.Tensor] = {}
        self.is_forward = True

    def run(self) -> Results:
        trial, device = self.trial, self.mesh.device
        plan = self._double()
        args, kwargs = trial.probe.on(device)
        with running(device, self.mode):
            args, kwargs = map_tensors((args, kwargs), self._with_gradient, objects=True)
            outputs = _floats(joined(plan.survey.by_fqn[trial.entry](*args, **kwargs)))
            self.is_forward = False
            self.results.outputs = [_kept(each) for each in outputs]
            roots = [(each * _noise(each.shape, device)).sum() for each in outputs if each.requires_grad]
            if roots and trial.backward:
                torch.stack(roots).sum().backward()
            with torch.no_grad():
                for crossing, output in self.block_outputs.items():
                    self.results.blocks[crossing] = [_kept(each) for each in _floats(joined(output))]
            if self.is_split and trial.layouts and trial.backward:
                self._average_gradients(plan)
        self.results.input_gradients = {name: _kept(x.grad) for name, x in self.leaves.items() if x.grad is not None}
        self.block_outputs.clear()
        return self.results

    @property
    def ranks(self) -> Ranks:
        return self.peers if isinstance(self.peers, Ranks) else Ranks(self.mesh.context)

    @property
    def place(self) -> str:
        """The FQN of the module that is running, or in the backward pass, of the last one that got a gradient."""
        if self.stack:
            return self.stack[-1]
        return next(reversed(self.results.gradients), "").rpartition(".")[0]

    def _double(self) -> ModelPlan:
        trial = self.trial
        plan = Double(
            trial.model,
            self.mesh.device,
            trial.seed,
            trial.portable,
            setting=lambda name, value: trial.settings.get((name, value), value),
        ).plan
        modules = plan.survey.by_fqn
        for fqn, output in trial.left_out.items():
            vars(modules[fqn])["forward"] = partial(pass_on, output)
        if trial.chunked_loss:
            chunk_loss(plan)
        if self.is_split and trial.splits_layers:
            styles = {fqn: style for fqn, style in plan.styles.items() if self._runs(fqn)}
            split_double(replace(plan, styles=styles), self.mesh)
        if self.is_split and trial.layouts:
            layouts = {fqn: layout for fqn, layout in trial.layouts.items() if self._runs(fqn)}
            split_sequence(replace(plan, layouts=layouts), self.ranks)
        self._watch(plan)
        return plan

    def _runs(self, fqn: str) -> bool:
        above = ancestors(fqn)
        return self.trial.entry in above and self.trial.left_out.keys().isdisjoint(above)

    def _watch(self, plan: ModelPlan) -> None:
        for fqn, module in plan.survey.by_fqn.items():
            if not self._runs(fqn):
                continue
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(partial(self._shift, fqn))
            module.register_forward_pre_hook(partial(self._enter, fqn), with_kwargs=True, prepend=True)
            module.register_forward_hook(partial(self._leave, fqn))
        for fqn, (param, cut) in self._trained(plan).items():
            param.register_post_accumulate_grad_hook(partial(self._take_gradient, fqn, cut))

    def _trained(self, plan: ModelPlan) -> dict[str, tuple[torch.Tensor, Split | None]]:
        """Returns each parameter that trains, with how to cut its gradient if only the other run splits that."""
        found = {}
        for info in plan.tensors:
            if info.trains and (self._runs(info.fqn) or len(info.paths) > 1):
                param = getattr(*info.owners[0]) if info.owners else info.tensor
                found[info.fqn] = param, info.split if self.trial.splits_layers and not is_dtensor(param) else None
        return found

    def _with_gradient(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        self.leaves[f"input {len(self.leaves)}"] = tensor
        return tensor.requires_grad_().clone() if self.trial.backward and len(self.leaves) == 1 else tensor

    def _shift(self, fqn: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        """Adds zeros that get a gradient, since the embedding itself may be frozen or too large for one."""
        is_in_block = not set(self.trial.model.blocks).isdisjoint(ancestors(fqn))
        if is_in_block or not isinstance(output, torch.Tensor) or not output.is_floating_point():
            return output
        zeros = output.new_zeros(output.shape[-1:]).requires_grad_(self.trial.backward)
        return output + self.leaves.setdefault(f"the output of {fqn}", zeros)

    def _enter(self, fqn: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.is_forward:
            self.stack.append(fqn)
            self._cross(fqn, False, (args, kwargs))

    def _leave(self, fqn: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if self.is_forward:
            while self.stack and self.stack.pop() != fqn:  # the model has caught an error
                pass
            crossing = self._cross(fqn, True, output)
            if fqn in self.trial.model.blocks:
                self.block_outputs[crossing] = output

    def _cross(self, fqn: str, leaves: bool, value: Any) -> Crossing:
        count = self.counts[fqn, leaves] = self.counts.get((fqn, leaves), -1) + 1
        crossing, first = Crossing(fqn, leaves, count), next(iter(_floats(value)), None)
        if first is not None and type(first).__name__ in _PLAIN:
            self.results.crossings[crossing] = _kept(first)
        return crossing

    def _take_gradient(self, fqn: str, cut: Split | None, param: Any) -> None:
        """Keeps a sketch and frees the gradient, so that no two are held at once."""
        gradient, param.grad = param.grad, None
        if is_dtensor(gradient):
            gradient = gradient.redistribute(placements=param.placements).to_local()
        gradient = gradient.to_dense()
        sketch = _sketch(local_part(gradient, cut, self.mesh.tensor.rank, self.mesh.tensor.size) if cut else gradient)
        self.results.gradients[fqn] = sketch + self.results.gradients.get(fqn, 0)

    def _average_gradients(self, plan: ModelPlan) -> None:
        """A rank that has no gradient for a parameter, as for an expert without tokens, adds zeros."""
        found, sketches = self.results.gradients, {}
        for fqn, (param, _) in self._trained(plan).items():
            local: Any = param.to_local() if is_dtensor(param) else param  # type: ignore[attr-defined]
            sketches[fqn] = found[fqn] if fqn in found else torch.zeros(_sketch_size(local.shape), device=CPU)
        if sketches:
            total = self.ranks.all_reduce(torch.cat(list(sketches.values())).to(self.mesh.device))
            parts = (total.cpu() / self.mesh.context.size).split([len(each) for each in sketches.values()])
            found.update(zip(sketches, parts, strict=True))


class _Mode(Arithmetic):
    def __init__(self, results: Results, lockstep: Lockstep | None) -> None:
        super().__init__()
        self.results, self.lockstep = results, lockstep

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.lockstep:
            self.lockstep.before(operator)
        elif operator in (aten.topk.default, aten.argmax.default, aten.max.dim) and args[0].is_floating_point():
            chosen = args[1] if operator is aten.topk.default else 1
            scores = torch.atleast_1d(args[0]).cpu().sort(descending=True).values[..., : chosen + 1]
            gaps = (scores[..., :-1] - scores[..., 1:]) / scores.abs().amax(-1, keepdim=True)
            self.results.has_close_call |= bool((gaps < _CLOSE_CALL).any())
        return super().run(operator, args, kwargs)


def _floats(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(CPU, copy=True)


def _noise(shape: Any, device: torch.device) -> torch.Tensor:
    """Returns numbers without a pattern that a model could share. Random draws are constants in a double's run."""
    angles = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=CPU).square_().remainder_(10007)
    return angles.cos_().float().view(shape).to(device)


def _sketch(gradient: torch.Tensor) -> torch.Tensor:
    """Returns a few weighted sums of each row. Sketches add up as gradients do, and their elements are as large."""
    if gradient.dim() < 2:
        return _kept(gradient).flatten()
    rows = gradient.detach().cpu().flatten(1)
    return (rows @ _noise((rows.shape[1], _SKETCH_COLUMNS), CPU)).flatten() / math.sqrt(max(rows.shape[1], 1))


def _sketch_size(shape: torch.Size) -> int:
    return shape.numel() if len(shape) < 2 else shape[0] * _SKETCH_COLUMNS
