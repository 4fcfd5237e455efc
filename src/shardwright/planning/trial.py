"""Steps a twin of an optimizer on one small matrix, the *subject*, and records where that goes.

Trials that differ in one thing, such as a neighbour in the subject's group, show what the optimizer depends on.
A *long* trial goes on after the first steps: it sets the twin's step counters forward, past any warm-up, and makes the
neighbour's gradients very large and very small, past any threshold.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright._compat.optimizers import step_without_hooks
from shardwright.nested import is_dtensor, local_tensor
from shardwright.planning.twin import twin_of

SHAPE = (96, 80)  # large enough for 8-bit optimizers to quantize
_FIRST_STEPS = 3
_AGES = (1000, 10_080_000)  # the second is a multiple of most periods, and float32 can still count there
_MOST_AGES = 4  # of those taken from the optimizer's settings
_LOUDNESS = (1e4, 1e-3, 30.0, 3.0)  # of the neighbour's gradient, in the steps around each age

Split = Callable[[torch.Tensor], list[torch.Tensor]]
Neighbour = Literal["after", "before", "placeholder"]
_Place = tuple[dict[Any, Any], Any]  # a table and a key in it


@dataclass(frozen=True, kw_only=True)
class Seed:
    """What a parameter has before its first step, such as a `use_muon` flag in its state or as an attribute."""

    state: Mapping[str, Any] = field(default_factory=dict)
    like_weight: tuple[str, ...] = ()  # names in the state that hold a tensor of its shape
    tags: Mapping[str, Any] = field(default_factory=dict)

    def plant(self, optimizer: Optimizer, param: torch.Tensor) -> None:
        vars(param).update(self.tags)
        state = {name: torch.zeros_like(param) for name in self.like_weight}
        state |= {name: value.clone() if torch.is_tensor(value) else value for name, value in self.state.items()}
        if state:
            optimizer.state[param] = state


def tags_of(param: torch.Tensor) -> dict[str, Any]:
    """Returns the plain attributes that a script has put on a parameter for its optimizer to read."""
    return {name: value for name, value in vars(param).items() if type(value) in (bool, float, str) and name[0] != "_"}


@dataclass(kw_only=True)
class Outcome:
    twin: Optimizer
    first: list[torch.Tensor] = field(default_factory=list)  # the subject after the first steps
    later: list[torch.Tensor] = field(default_factory=list)  # at each call of a closure, and after each age
    weights: list[nn.Parameter]
    gradients: Literal["kept", "changed", "zeroed", "dropped"] = "kept"  # what a step did to the subject's
    draws: bool = False  # its first steps took random numbers, or may have


@dataclass(frozen=True, kw_only=True)
class Trial:
    """How a twin is stepped. It is kept with the results, so it must not hold the optimizer or its parameters."""

    group: dict[str, Any]  # the settings of one group
    device: torch.device
    seed: Seed = field(default_factory=Seed)
    long: bool = False
    train: bool = False  # its `train()` is called first, as a schedule-free optimizer asks
    closure: bool = False  # the gradients come from a closure
    settings: Mapping[str, Any] = field(default_factory=dict)  # in place of the group's

    def run(self, optimizer: Optimizer, split: Split | None = None, neighbour: Neighbour | None = None) -> Outcome:
        """`split` makes the tensors that stand for a matrix. Placeholders are neighbours without gradients."""
        with isolated():
            run = _Run(self, optimizer, split or (lambda tensor: [tensor]), neighbour)
            stream = torch.get_rng_state()
            for _ in range(_FIRST_STEPS - 1):
                run.step()
            before = _numbers(run.twin) if self.long else []
            run.step()
            run.outcome.first.append(run.subject())
            run.outcome.draws = self.device.type != "cpu" or not torch.equal(stream, torch.get_rng_state())
            if self.long:
                run.go_on([(table, key) for (table, key), old in before if _number(table.get(key)) == old + 1])
        return run.outcome

    def idle(self, optimizer: Optimizer, placeholder: bool) -> Optimizer:
        """Returns a twin after the first steps on a group in which this rank owns nothing."""
        with isolated():
            twin = self.twin(optimizer, [placeholder_for(SHAPE, torch.float32, self.device)] if placeholder else [])
            for _ in range(_FIRST_STEPS):
                step_without_hooks(twin)(twin, *([lambda: torch.ones(())] if self.closure else []))
        return twin

    def twin(self, optimizer: Optimizer, params: list[nn.Parameter]) -> Optimizer:
        twin = twin_of(optimizer, self.group, params)
        settings = twin.param_groups[0]
        settings.update({name: False for name in ("capturable", "fused") if settings.get(name)})
        settings.update(self.settings)
        if names := self.group.get("param_names"):
            settings["param_names"] = [names[0] for _ in params]
        if settings.get("lr") is not None:
            settings["lr"] = max(float(settings["lr"]), 0.01)  # a warm-up starts at 0
        if self.train:
            twin.train()  # type: ignore[attr-defined]
        return twin


class _Run:
    """One trial under way."""

    def __init__(self, trial: Trial, optimizer: Optimizer, split: Split, neighbour: Neighbour | None) -> None:
        self.trial, self.split, self.samples = trial, split, samples()
        self.drift: torch.Tensor | float = 0.0  # what the gradients have in common
        self.has_neighbour = neighbour in ("after", "before")
        parts, others = self.draw(3.0)
        self.parts = [nn.Parameter(part) for part in parts]
        self.others = [nn.Parameter(other) for other in others]
        params = [*self.others, *self.parts] if neighbour == "before" else [*self.parts, *self.others]
        if neighbour == "placeholder":
            first, last = (placeholder_for(SHAPE, torch.float32, trial.device) for _ in range(2))
            params = [first, *params, last]
        self.twin = trial.twin(optimizer, params)
        for param in (*self.parts, *self.others):
            trial.seed.plant(self.twin, param)
        self.outcome = Outcome(twin=self.twin, weights=params)

    def draw(self, loudness: float) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns the next sample for the subject, and for its neighbour."""
        sample = (next(self.samples) + self.drift).to(self.trial.device)
        others = self.split(sample.flip(0) * loudness) if self.has_neighbour else []
        return [part.clone() for part in self.split(sample)], others

    def subject(self) -> torch.Tensor:
        parts: list[Any] = [part.detach() for part in self.parts]
        whole = [part.full_tensor() if is_dtensor(part) else part for part in parts]
        return torch.cat([part.flatten() for part in whole]).cpu()

    def step(self, loudness: float = 3.0) -> None:
        parts, others = self.draw(loudness)
        pairs = list(zip([*self.parts, *self.others], [*parts, *others], strict=True))

        def closure() -> torch.Tensor:
            self.outcome.later.append(self.subject())
            for param, sample in pairs:
                param.grad = sample + param.detach()
            return torch.stack([(sample + param.detach()).square().sum() / 2 for param, sample in pairs]).sum()

        if self.trial.closure:
            step_without_hooks(self.twin)(self.twin, closure)
            return
        is_sparse = "Sparse" in type(self.twin).__name__
        for param, sample in pairs:
            param.grad = sample.clone().to_sparse() if is_sparse else sample.clone()
        step_without_hooks(self.twin)(self.twin)
        left = self.parts[0].grad
        if left is None:
            self.outcome.gradients = "dropped"
        elif not is_sparse and not torch.equal(local_tensor(left), local_tensor(parts[0])):
            self.outcome.gradients = "changed" if local_tensor(left).any() else "zeroed"

    def go_on(self, counters: list[_Place]) -> None:
        """Takes a few steps around each age. They may fail at an age that the optimizer was not built to reach."""
        tables = (vars(type(self.twin)), vars(self.twin), self.twin.param_groups[0])
        named = {value for table in tables for value in table.values() if type(value) is int and 8 < value < _AGES[-1]}
        age, self.drift = _FIRST_STEPS, 3 * next(self.samples)  # a rate that adapts, as Prodigy's, grows only then
        with contextlib.suppress(Exception):
            for target in (age + 2, *sorted({*sorted(named)[:_MOST_AGES], *_AGES})):
                jump = max(target - 2 - age, 0)
                for table, key in counters:
                    table[key] = table[key] + jump
                for loudness in _LOUDNESS:
                    self.step(loudness)
                age += jump + len(_LOUDNESS)
                self.outcome.later.append(self.subject())


def _numbers(twin: Optimizer) -> list[tuple[_Place, float]]:
    """Returns the numbers that the twin keeps, among which a step counter is one that a step raises by 1."""
    tables: list[dict[Any, Any]] = [vars(twin), twin.param_groups[0], twin.state]
    seen, found = set(map(id, tables)), []
    package = type(twin).__module__.partition(".")[0]
    for table in tables:  # which grows
        for key, value in table.items():
            is_helper = type(value).__module__.partition(".")[0] == package and not isinstance(value, nn.Module)
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", None) if is_helper else None
            if (number := _number(value)) is not None:
                found.append(((table, key), number))
            elif isinstance(inner, dict) and id(inner) not in seen:
                seen.add(id(inner))
                tables.append(inner)
    return found


def _number(value: object) -> float | None:
    if isinstance(value, torch.Tensor):
        is_scalar = value.numel() == 1 and not (value.is_complex() or value.is_meta or is_dtensor(value))
        return float(value) if is_scalar else None
    return float(value) if isinstance(value, (int, float)) and not isinstance(value, bool) else None


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def placeholder_for(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """Returns a parameter of this shape that takes the memory of one element."""
    zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
    return nn.Parameter(zeros, dtype.is_floating_point or dtype.is_complex)


def alike(ones: list[torch.Tensor], others: list[torch.Tensor], tolerance: float = 1e-3) -> bool:
    """Whether two trials moved the subject in the same way, as far as both went."""
    start = next(samples()).flatten()
    for one, other in zip(ones, others, strict=False):
        one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
        if (one - other).abs().max() > tolerance * (other - start).abs().max() + 1e-8:
            return False
    return True


def settings_alike(one: Outcome, other: Outcome) -> bool:
    """Whether the numbers that belong to no single tensor came out the same. Every rank must have the same ones."""
    ours, theirs = ({**each.twin.param_groups[0], **each.twin.state} for each in (one, other))
    for name in (name for name in ours if isinstance(name, str)):
        first, second = _number(ours[name]), _number(theirs.get(name))
        if first is not None and second is not None and abs(first - second) > 1e-3 * abs(second):
            return False
    return True


def has_moved(outcome: Outcome) -> bool:
    start = next(samples()).flatten()
    return any(not torch.equal(subject, start) for subject in (*outcome.first, *outcome.later))


def samples() -> Iterator[torch.Tensor]:
    """Yields the subject's first value, and then its gradients."""
    generator = torch.Generator("cpu").manual_seed(0)
    ramp = torch.linspace(0.01, 0.1, SHAPE[0], device="cpu", dtype=torch.float32)[:, None]
    while True:
        yield torch.randn(SHAPE, generator=generator, device="cpu", dtype=torch.float32) * ramp
