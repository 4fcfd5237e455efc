"""Learns what an optimizer needs by running a copy of it on tiny tensors."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from shardwright._compat.optimizers import step_without_hooks
from shardwright.distributed.device import CPU
from shardwright.nested import tensors_in
from shardwright.planning.twin import has_handle, twin_of
from shardwright.planning.walk import walk

# Large enough for 8-bit optimizers to quantize, and cut at no multiple of a row or a block.
_SHAPE, _CUT = (96, 80), 3001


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


def requirements_of(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> OptimizerRequirements:
    """Tries a twin of the optimizer with the settings of one group, on the CPU or else on the device."""
    name = type(optimizer).__name__
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return OptimizerRequirements(name, False, False, failure="it wraps another optimizer")
    failure = ""
    for where in dict.fromkeys((CPU, device)):
        try:
            requirements = _try(optimizer, group, where)
        except Exception as error:
            failure = f"a trial step on a small tensor failed ({type(error).__name__}: {error})"
            continue
        if failure:
            return replace(
                requirements, not_on_host=f"{failure}. Use an optimizer that runs on the CPU, or leave out offload"
            )
        if group.get("capturable") and not _is_capturable_on_host(optimizer, group):
            return replace(
                requirements, not_on_host="capturable=True needs a device. Leave it out, or leave out offload"
            )
        return requirements
    return OptimizerRequirements(name, False, False, failure=failure)


def _is_capturable_on_host(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    try:
        trial(optimizer, group, lambda t: [t], capturable=True)
    except Exception:
        return False
    return True


def _try(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> OptimizerRequirements:
    (whole,), twin = trial(optimizer, group, lambda t: [t.to(device)])
    state = sum(t.nbytes for _, t in walk(dict(twin.state), "", set()) if isinstance(t, torch.Tensor) and t.dim())
    (beside, _), _ = trial(optimizer, group, lambda t: [t.to(device), (t.flip(0) * 3).to(device)])
    try:
        parts, _ = trial(optimizer, group, lambda t: list(t.to(device).flatten().tensor_split([_CUT])))
        elementwise = alike(torch.cat(parts).view(_SHAPE), whole)
    except Exception:  # it wants a matrix
        elementwise = False
    separable = alike(beside, whole)
    return OptimizerRequirements(
        name=type(optimizer).__name__,
        elementwise=elementwise and separable,
        separable=separable,
        state=round(state / whole.nbytes, 2),
        raw_memory=has_handle(optimizer) and _writes_raw_memory(optimizer, group, device),
    )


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


def _writes_raw_memory(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> bool:
    """Whether the weights move with no torch function moving them. Trying that on a DTensor would end the process."""
    with _Writes() as writes:
        (weight,), _ = trial(optimizer, group, lambda t: [t.to(device)])
    written = {tensor.untyped_storage().data_ptr() for tensor in writes.changed}
    moved = not torch.equal(weight.cpu(), next(_samples()))
    return moved and weight.untyped_storage().data_ptr() not in written


def alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two trials moved the weights in the same way."""
    one, other, start = one.cpu(), other.cpu(), next(_samples())
    return bool((one - other).abs().max() <= 1e-3 * (other - start).abs().max() + 1e-8)


def trial(
    optimizer: Optimizer,
    group: dict[str, Any],
    split: Callable[[torch.Tensor], list[torch.Tensor]],
    fused: bool = False,
    capturable: bool = False,
) -> tuple[list[torch.Tensor], Optimizer]:
    """The parts of one fixed matrix after three steps of a copy of the optimizer, and that copy."""
    samples = _samples()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        params = [nn.Parameter(part.clone()) for part in split(next(samples))]
        twin = twin_of(optimizer, group, params)
        settings = twin.param_groups[0]
        settings.update({name: False for name in ("capturable", "fused") if settings.get(name)})
        if fused:
            settings["fused"] = True
        if capturable:
            settings["capturable"] = True
        if settings.get("lr") is not None:
            settings["lr"] = max(float(settings["lr"]), 0.01)  # a warm-up starts at 0
        step = step_without_hooks(twin)
        for _ in range(3):
            for param, gradient in zip(params, split(next(samples)), strict=True):
                param.grad = gradient.clone().to_sparse() if "Sparse" in type(twin).__name__ else gradient.clone()
            step(twin)
    return [param.detach() for param in params], twin


def _samples() -> Iterator[torch.Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)
    ramp = torch.linspace(0.01, 0.1, _SHAPE[0], device="cpu", dtype=torch.float32)[:, None]
    while True:
        yield torch.randn(_SHAPE, generator=generator, device="cpu", dtype=torch.float32) * ramp
