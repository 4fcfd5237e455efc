"""Finds what the proof can run: the whole model on an example or on made-up inputs, or else each block by itself."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardwright.distributed.control import ControlChannel
from shardwright.distributed.device import CPU
from shardwright.nested import map_tensors, tensors_in
from shardwright.paths import ancestors
from shardwright.planning.doubles import running
from shardwright.planning.doubles.probes import LENGTH, Corner, Inputs, Probe, corners, guesses
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.context_parallel.layout import Call, Layout, layouts_of
from shardwright.transforms.proof.lockstep import PLACE
from shardwright.transforms.proof.observation import Observation, SampleCall, first_float, observe

_MOST_TOKENS = 1 << 13  # of a batch that cannot be cut
_COPIES = 16  # of its widest activation, that a run is taken to hold
_NEGLIGIBLE = 1 << 24  # elements
_MOST_BYTES = 1 << 24  # of a batch that is sent to the other ranks as it is


@dataclass(kw_only=True)
class Subject:
    """A module of the double, and probes for it. The first is known to run."""

    entry: str  # the module's FQN
    probes: list[Probe]
    portable: bool  # it runs only with another attention implementation than its own
    seen: Observation
    shorter: dict[str, SampleCall] = field(default_factory=dict)  # the blocks' calls at another length


class Finder:
    """`ranks` is how many split the sequence."""

    def __init__(self, model: ModelPlan, device: torch.device, ranks: int) -> None:
        self.model, self.device, self.ranks = model, device, ranks
        self.length = max(LENGTH, 4 * ranks - 1)  # which they do not divide, unless there are 13
        self.has_interface = any(hasattr(each, "set_attn_implementation") for each in model.survey.modules.values())
        self.failure = ""  # why the double first failed to run

    def on_shared_batch(self, name: str, args: Any, kwargs: Any, control: ControlChannel) -> Subject | None:
        """All ranks take rank 0's batch, so that they take the same steps."""
        call = None
        with control.propagating_errors(PLACE):
            if control.rank == 0:
                size = sum(each.numel() * each.element_size() for each in tensors_in((args, kwargs), objects=True))
                rows = 2 if size > _MOST_BYTES else None
                call = Corner(name=name, args=args, kwargs=kwargs, length=None, rows=rows).plain()
        shared: Any = control.broadcast(call)
        with control.propagating_errors(PLACE):
            subject = self.on_batch(name, shared.args, shared.kwargs)
        return subject

    def on_batch(self, name: str, args: Any, kwargs: Any, batch_first: bool = True) -> Subject | None:
        for corner in corners(name, args, kwargs, self.length, batch_first):
            probe = corner.plain()
            tokens = [each.numel() for each in tensors_in((probe.args, probe.kwargs)) if not each.is_floating_point()]
            if max(tokens, default=0) > _MOST_TOKENS or not (subject := self._subject("", probe)):
                continue
            if batch_first and self._has_sequence_first(subject):
                return self.on_batch(name, args, kwargs, batch_first=False)
            if corner.length:
                subject.probes += self._at_own_length(corner)
                subject.probes.append(replace(corner, length=self._divisible(corner.length)).crowded())
                subject.shorter = self._calls(subject, replace(corner, length=corner.length - 2).plain())
            return subject
        return None

    def _at_own_length(self, corner: Corner) -> list[Probe]:
        """A real sample may reach code that a short one does not. It is run if it takes less memory than a block."""
        probe = replace(corner, length=None, rows=1).plain()
        sizes = [size for info in self.model.tensors for size in info.shape]
        block = max((sum(each.numel() for each in block.parameters()) for block in self.model.block_modules), default=0)
        activations = _COPIES * probe.length * max([probe.length, *sizes])
        return (
            [probe] if self.ranks > 1 and self.length < probe.length and activations <= max(block, _NEGLIGIBLE) else []
        )

    def on_made_up(self, entry: str = "", vectors: bool = True) -> Subject | None:
        for inputs in guesses(self.model.survey.by_fqn[entry], self.length):
            is_wanted = inputs.length >= 2 * self.ranks and (vectors or not inputs.width)
            if is_wanted and (subject := self._on_inputs(entry, inputs)):
                return subject
        return None

    def blocks_alone(self, blocks: Iterable[str]) -> list[Subject]:
        """Takes one block of each class and shape."""
        firsts: dict[Any, str] = {}
        for fqn in blocks:
            block = self.model.survey.by_fqn[fqn]
            firsts.setdefault((repr(block), *(param.shape for param in block.parameters())), fqn)
        return [subject for fqn in firsts.values() if (subject := self.on_made_up(fqn))]

    def _on_inputs(self, entry: str, inputs: Inputs) -> Subject | None:
        make: Callable[[Inputs], Probe]
        for make in (Inputs.padded, Inputs.plain):
            if subject := self._subject(entry, make(inputs)):
                break
        else:
            return None
        if inputs.batch_first and self._has_sequence_first(subject):
            return self._on_inputs(entry, replace(inputs, batch_first=False))
        if "position_ids" in (packed := inputs.packed()).kwargs:
            subject.probes.append(packed)
        subject.probes.append(replace(inputs, length=self._divisible(inputs.length)).crowded())
        subject.shorter = self._calls(subject, make(replace(inputs, length=inputs.length - 2)))
        if not subject.shorter:
            subject.probes[-1] = inputs.crowded()
        return subject

    def _divisible(self, length: int) -> int:
        return length // self.ranks * self.ranks

    def _subject(self, entry: str, probe: Probe) -> Subject | None:
        for portable in (False, True) if self.has_interface else (False,):
            try:
                seen = observe(self.model, entry, probe, self.device, portable)
            except Exception as error:
                self.failure = self.failure or f"{type(error).__name__}: {error}"
            else:
                return Subject(entry=entry, probes=[probe], portable=portable, seen=seen)
        return None

    def _calls(self, subject: Subject, probe: Probe) -> dict[str, SampleCall]:
        if self.ranks > 1:
            with suppress(Exception):  # the model takes one length only
                return observe(self.model, subject.entry, probe, self.device, subject.portable).calls
        return {}

    def _has_sequence_first(self, subject: Subject) -> bool:
        """Whether a change to the first token reaches the next row of the input, and no other column."""
        probe = subject.probes[0]
        args, kwargs = probe.on(CPU)
        first = next((each for each in tensors_in((args, kwargs), objects=True) if each.dim() > 1), None)
        if self.has_interface or first is None or min(first.shape[:2]) < 2:
            return False
        first[0, 0] = next((each for each in first.flatten(0, 1) if not torch.equal(each, first[0, 0])), first[0, 0])
        for fqn, call in self._calls(subject, replace(probe, args=args, kwargs=kwargs)).items():
            before, after = first_float(subject.seen.calls.get(fqn, call).output), first_float(call.output)
            if before is not None and after is not None and before.shape[:2] == first.shape[:2]:
                differs = ((before - after).abs() > 1e-4).cpu()
                if differs[1, 0].any() and not differs[:, 1:].any():
                    return True
        return False


def candidate_layouts(subjects: list[Subject], device: torch.device) -> dict[str, list[Layout]]:
    """Returns the ways to split each block whose input follows the sequence's length, the likeliest first."""
    found: dict[str, list[Layout]] = {}
    for subject in subjects:
        for fqn, call in subject.seen.calls.items():
            if fqn not in found and fqn in subject.shorter and (layouts := _layouts(call, subject.shorter[fqn])):
                found[fqn] = layouts
    if found or any(subject.shorter for subject in subjects):
        return found
    for subject in subjects:  # a model of one length, whose blocks may take others
        for fqn, call in subject.seen.calls.items():
            with suppress(Exception), running(device), torch.no_grad():
                if layouts := _layouts(call, _shortened(call)):
                    found.setdefault(fqn, layouts)
    return found


def _layouts(call: SampleCall, shorter: SampleCall) -> list[Layout]:
    return layouts_of(call.block, *(Call(each.args, each.kwargs, each.output) for each in (call, shorter)))


def _shortened(call: SampleCall) -> SampleCall:
    """Takes a token off the sequence, which is the dimension before the features."""
    hidden: Any = first_float((call.args, call.kwargs))
    length = hidden.shape[-2] if hidden.dim() > 2 else None

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if tensor is hidden:
            return tensor[..., :-1, :].contiguous() if length else tensor
        return tensor[tuple(slice(-1 if size == length else None) for size in tensor.shape)].contiguous()

    args, kwargs = map_tensors((call.args, call.kwargs), cut)
    return replace(call, args=args, kwargs=kwargs, output=call.block(*args, **kwargs))


def blocks_with_unproved_layers(model: ModelPlan, subjects: list[Subject]) -> list[str]:
    """Returns the blocks with layers that tensor parallelism splits and that no subject has called, as a tower's."""
    reached = {fqn for subject in subjects for fqn in subject.seen.calls}
    holding = {above for fqn in model.styles for above in ancestors(fqn)}
    return [fqn for fqn in model.blocks if fqn in holding and fqn not in reached]
