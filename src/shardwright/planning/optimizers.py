"""Learns what an optimizer needs, from its class if we know it, and from trials of its twin on tiny tensors."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwright._compat.optimizers import STEP_WAS_CALLED, is_hook_table
from shardwright.distributed.device import CPU
from shardwright.nested import tensors_in
from shardwright.planning.known_optimizers import Known, known_as
from shardwright.planning.trial import Outcome, Seed, Trial, alike, has_moved, settings_alike, tags_of
from shardwright.planning.twin import has_handle
from shardwright.planning.walk import walk

_CUT = 3001  # at no multiple of a row or of an 8-bit optimizer's block
_MOST_SEEDS = 4
_FINE = 1e-5
_OF_TORCH = ("defaults", "param_groups", "param_names", "params", "state")
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class OptimizerRequirements:
    """What one parameter group of an optimizer asks of the tensors that it steps. The defaults are AdamW's."""

    name: str = "AdamW (assumed)"
    elementwise: bool = True  # any run of elements can be stepped by itself
    separable: bool = True  # any tensor can be stepped by itself
    state: float = 2.0  # bytes of state for each byte of weight
    failure: str = ""  # why the trial could not be run
    not_on_host: str = ""  # why it cannot step tensors in host memory, as offload needs, and the fix
    raw_memory: bool = False  # its native code writes through a tensor's address, and a DTensor has none
    known: Known = "elementwise"

    coupled_at_times: bool = False  # it is separable in ordinary first steps, but not later, or not with a closure
    communicates: bool = False  # its step makes collectives of its own
    skips_placeholders: bool = True  # it leaves a parameter without a gradient alone
    positional: bool = False  # a tensor's update depends on its place in the group
    can_idle: bool = True  # a group with nothing to step keeps the same settings as one with something
    divisible: bool = True  # a step may be divided among several calls of `step()`, each with some of the gradients
    changes_gradients: bool = False
    drops_gradients: bool = False  # it sets `.grad` to None
    trials: tuple[Trial, ...] = field(default=(), compare=False, repr=False)  # those that ran, one for each seed

    @property
    def takes_owners(self) -> bool:
        """Whether, under FSDP, each tensor goes whole to one rank for the step."""
        keeps_places = self.skips_placeholders or not self.positional
        return self.known != "elementwise" and self.separable and keeps_places and not self.communicates


@dataclass
class _Memo:
    """What has been found out about one optimizer."""

    # By group. They are taken once, since later a rank has only some of the state.
    seeds: dict[int, list[list[Seed]]] = field(default_factory=dict)
    requirements: dict[str, OptimizerRequirements] = field(default_factory=dict)


_memos: WeakIdKeyDictionary = WeakIdKeyDictionary()


def requirements_of(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device, afresh: bool = False, long: bool = True
) -> OptimizerRequirements:
    """Tries a twin of the optimizer with the settings of one group, unless it has been tried with the same ones.

    Without `long` it is not taken past a warm-up, which matters only to an engine that splits its state.
    """
    memo: _Memo = _memos.setdefault(optimizer, _Memo())
    number = next(number for number, each in enumerate(optimizer.param_groups) if each is group)
    if number not in memo.seeds:
        memo.seeds[number] = [[Seed()]] if known_as(optimizer) == "elementwise" else _seeds(optimizer, group)
    settings = {name: value for name, value in group.items() if name not in ("params", "param_names", "lr")}
    long = long and known_as(optimizer) == "unknown"
    key = repr((settings, plain_settings(optimizer), memo.seeds[number], device, long))
    if afresh:
        memo.requirements.clear()
    if key not in memo.requirements:
        memo.requirements[key] = _find_out(optimizer, group, device, memo.seeds[number], long)
    return memo.requirements[key]


def plain_settings(optimizer: Optimizer, group: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns the numbers, flags and names among a group's settings, or else among the optimizer's attributes."""
    table = vars(optimizer) if group is None else group
    return {name: value for name, value in table.items() if isinstance(value, _PLAIN) and name != STEP_WAS_CALLED}


def _seeds(optimizer: Optimizer, group: dict[str, Any]) -> list[list[Seed]]:
    """Returns the kinds of parameter in the group: by their flags alone, and with all that their state holds."""
    flags: dict[str, Seed] = {}
    full: dict[str, Seed] = {}
    for param in group["params"]:
        state, tags = optimizer.state.get(param, {}), tags_of(param)
        flagged = Seed(state={name: value for name, value in state.items() if type(value) in (bool, str)}, tags=tags)
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        values = {name: value for name, value in state.items() if isinstance(value, _PLAIN)}
        values |= {name: torch.zeros((), dtype=value.dtype) for name, value in tensors.items() if not value.dim()}
        like_weight = tuple(name for name, value in tensors.items() if value.dim() and value.shape == param.shape)
        flags.setdefault(repr(flagged), flagged)
        full.setdefault(repr(flagged), Seed(state=values, like_weight=like_weight, tags=tags))
    choices = [list(seeds.values())[:_MOST_SEEDS] or [Seed()] for seeds in (flags, full)]
    return choices[:1] if repr(choices[0]) == repr(choices[1]) else choices


def _find_out(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device, seeds: list[list[Seed]], long: bool
) -> OptimizerRequirements:
    """Runs the trials on the CPU, or else on the device."""
    unfit = OptimizerRequirements(type(optimizer).__name__, elementwise=False, separable=False, known="unknown")
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return replace(unfit, failure="it wraps another optimizer")
    failure = ""
    for where in dict.fromkeys((CPU, device)):
        try:
            with _Collectives() if known_as(optimizer) == "unknown" else nullcontext() as collectives:
                requirements = _try_each_way(optimizer, group, where, seeds, long)
        except Exception as error:
            failure = f"a trial step on a small tensor failed ({type(error).__name__}: {error})"
            continue
        requirements = replace(requirements, communicates=collectives is not None and collectives.seen)
        if failure:
            return replace(
                requirements, not_on_host=f"{failure}. Use an optimizer that runs on the CPU, or leave out offload"
            )
        if group.get("capturable") and not _is_capturable_on_host(optimizer, requirements.trials[0]):
            return replace(
                requirements, not_on_host="capturable=True needs a device. Leave it out, or leave out offload"
            )
        return requirements
    return replace(unfit, failure=failure)


def _is_capturable_on_host(optimizer: Optimizer, trial: Trial) -> bool:
    return _holds(lambda: bool(replace(trial, long=False, settings={"capturable": True}).run(optimizer)))


def _try_each_way(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device, choices: list[list[Seed]], long: bool
) -> OptimizerRequirements:
    """Gives the twin more only if it fails without: its constructor's state, a call of `train()`, a closure."""
    known, errors = known_as(optimizer), []
    settings = {name: value for name, value in group.items() if name != "params"}
    plain = Trial(group=settings, device=device, long=long)
    ways = [plain]
    if callable(getattr(optimizer, "train", None)):
        ways.append(replace(plain, train=True))
    if known == "unknown":
        ways.append(replace(plain, closure=True))
    for trial in ways:
        for seeds in choices:
            try:
                return _together([_try(optimizer, replace(trial, seed=seed), known) for seed in seeds])
            except Exception as error:
                errors.append(error)
    raise errors[0]


def _together(found: list[OptimizerRequirements]) -> OptimizerRequirements:
    """Returns what a group needs whose parameters need these."""
    coupled = [each for each in found if not each.separable]
    return replace(
        found[0],
        elementwise=all(each.elementwise for each in found),
        separable=not coupled,
        coupled_at_times=bool(coupled) and all(each.coupled_at_times for each in coupled),
        state=max(each.state for each in found),
        skips_placeholders=all(each.skips_placeholders for each in found),
        positional=any(each.positional for each in found),
        can_idle=all(each.can_idle for each in found),
        divisible=all(each.divisible for each in found),
        changes_gradients=any(each.changes_gradients for each in found),
        drops_gradients=all(each.drops_gradients for each in found),
        trials=tuple(trial for each in found for trial in each.trials),
    )


def _try(optimizer: Optimizer, trial: Trial, known: Known) -> OptimizerRequirements:
    whole = trial.run(optimizer)
    state = sum(t.nbytes for _, t in walk(dict(whole.twin.state), "", set()) if isinstance(t, torch.Tensor) and t.dim())
    found = OptimizerRequirements(
        name=type(optimizer).__name__, state=round(state / whole.first[0].nbytes, 2), known=known, trials=(trial,)
    )
    if known == "elementwise":
        return found
    # The short trial goes first, since a long vector may cost a preconditioned optimizer dearly.
    in_parts = _holds(lambda: alike(replace(trial, long=False).run(optimizer, _cut).first, whole.first))
    if in_parts and known == "unknown":
        in_parts = _holds(lambda: same(trial.run(optimizer, _cut), whole))
    found = replace(
        found,
        elementwise=in_parts,
        changes_gradients=whole.gradients in ("changed", "zeroed"),
        drops_gradients=whole.gradients == "dropped",
    )
    return found if known == "per-tensor" else _try_unknown(optimizer, trial, whole, found)


def _cut(tensor: torch.Tensor) -> list[torch.Tensor]:
    return list(tensor.flatten().tensor_split([_CUT]))


def _try_unknown(
    optimizer: Optimizer, trial: Trial, whole: Outcome, found: OptimizerRequirements
) -> OptimizerRequirements:
    if not has_moved(whole) and _keeps_parameters(optimizer):
        raise ValueError("it steps a list of its own, and not its param_groups")
    beside = trial.run(optimizer, neighbour="after")
    short = replace(trial, long=False)
    with_closure = replace(short, closure=True)
    closure_couples = _holds(lambda: _is_coupled(optimizer, with_closure))
    # A neighbour changes no rounding, so even a small term shows. It does take its share of random numbers.
    starts_alike = whole.draws or alike(beside.first, whole.first, _FINE)
    separable = starts_alike and same(beside, whole) and not closure_couples
    positional = not _holds(lambda: alike(short.run(optimizer, neighbour="before").first, whole.first))
    skips = _holds(lambda: _skips_placeholders(optimizer, trial, whole, positional))
    busy = short.run(optimizer).twin
    can_idle = _holds(lambda: _all_settings(short.idle(optimizer, placeholder=skips)) == _all_settings(busy))
    # One that clears gradients may do so through `zero_grad`, which would clear those of the next bucket too.
    is_plain = skips and can_idle and not trial.closure and whole.gradients in ("kept", "changed")
    return replace(
        found,
        elementwise=found.elementwise and separable,
        separable=separable,
        coupled_at_times=not separable and not trial.closure and alike(beside.first, whole.first),
        skips_placeholders=skips,
        positional=positional,
        can_idle=can_idle,
        divisible=is_plain and _holds(lambda: _forgets_calls(optimizer, trial, whole.twin)),
        raw_memory=has_handle(optimizer) and _writes_raw_memory(optimizer, short),
        trials=(trial, with_closure) if closure_couples else (trial,),
    )


def same(one: Outcome, other: Outcome) -> bool:
    """Whether two trials went equally far, and moved the subject in the same way."""
    if len(one.later) != len(other.later) or not settings_alike(one, other):
        return False
    return alike([*one.first, *one.later], [*other.first, *other.later])


def _holds(claim: Callable[[], bool]) -> bool:
    """A claim whose trial raises does not hold."""
    try:
        return claim()
    except Exception:
        return False


def _keeps_parameters(optimizer: Optimizer) -> bool:
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    own = [value for name, value in vars(optimizer).items() if name != "param_groups" and type(value) in (list, tuple)]
    return any(id(tensor) in held for tensor in tensors_in(own))


def _is_coupled(optimizer: Optimizer, trial: Trial) -> bool:
    return not same(trial.run(optimizer, neighbour="after"), trial.run(optimizer))


def _skips_placeholders(optimizer: Optimizer, trial: Trial, whole: Outcome, positional: bool) -> bool:
    outcome = trial.run(optimizer, neighbour="placeholder")
    for placeholder in (outcome.weights[0], outcome.weights[-1]):
        if outcome.twin.state.get(placeholder) or placeholder.grad is not None or any(placeholder.stride()):
            return False
    return len(outcome.later) == len(whole.later) if positional else same(outcome, whole)


def _forgets_calls(optimizer: Optimizer, trial: Trial, stepped: Optimizer) -> bool:
    """Whether steps leave no trace but in each tensor's state, and it has nothing in which one could hide."""
    attributes = {name: value for name, value in vars(stepped).items() if not is_hook_table(name)}
    tables = (attributes, stepped.defaults, stepped.param_groups[0])
    if not all(_is_constant(value) for table in tables for name, value in table.items() if name not in _OF_TORCH):
        return False
    before = _shared_by_instances(type(stepped))
    replace(trial, long=False).run(optimizer)
    if not all(map(_is_constant, before)) or before != _shared_by_instances(type(stepped)):
        return False
    return not has_handle(optimizer) and _all_settings(stepped) == _all_settings(trial.twin(optimizer, []))


def _shared_by_instances(kind: type) -> list[object]:
    """Returns the attributes of the class, and the variables that its methods have captured."""
    found = []
    for base in (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("torch", "builtins")):
        for value in (value for name, value in vars(base).items() if not name.startswith("__")):
            if isinstance(value, FunctionType):
                found += [cell.cell_contents for cell in inspect.unwrap(value).__closure__ or ()]
            elif not isinstance(value, (staticmethod, classmethod, property)):
                found.append(value)
    return found


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, (*_PLAIN, torch.dtype, torch.device, FunctionType, ModuleType, type))


def _all_settings(twin: Optimizer) -> str:
    common = {key: value for key, value in twin.state.items() if isinstance(key, str)}
    kept = (*_PLAIN, tuple, torch.Tensor)
    tables = [
        {name: value for name, value in table.items() if isinstance(value, kept)}
        for table in (vars(twin), *twin.param_groups)
    ]
    return repr([*tables, common])


class _Collectives(TorchFunctionMode):
    """Notices collectives, and leaves them out: where an optimizer goes by its rank, the ranks' trials would part."""

    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) != torch.distributed.all_reduce.__module__:
            return function(*args, **(kwargs or {}))
        self.seen = True
        return SimpleNamespace(wait=lambda *_: True) if (kwargs or {}).get("async_op") else None


class _Writes(TorchFunctionMode):
    """Collects the tensors whose values a torch function changes."""

    def __init__(self) -> None:
        super().__init__()
        self.changed: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = [(t, t.detach().clone()) for t in tensors_in((args, kwargs)) if not t.is_sparse]
        result = function(*args, **(kwargs or {}))
        self.changed += [tensor for tensor, old in before if not torch.equal(tensor, old)]
        return result


def _writes_raw_memory(optimizer: Optimizer, trial: Trial) -> bool:
    """Whether the weights move with no torch function moving them. Trying that on a DTensor would end the process."""
    with _Writes() as writes:
        outcome = trial.run(optimizer)
    written = {tensor.untyped_storage().data_ptr() for tensor in writes.changed}
    return has_moved(outcome) and outcome.weights[0].untyped_storage().data_ptr() not in written
