"""Compares a split run with the whole one, and finds the innermost module where they part."""

from typing import NamedTuple

import torch

from shardwright.distributed.mesh import MeshDim
from shardwright.paths import ancestors, display_path
from shardwright.transforms.proof.runs import Crossing, Results

TOLERANCE = 1e-3  # of a tensor's norm. Rounding in fp32 gives about a thousandth of that.
_FLOOR = 1e-5  # of the largest gradient, for those that are zero but for rounding


class Finding(NamedTuple):
    order: tuple[int, int]  # of the ranks' findings, the least is nearest to the cause
    fqn: str
    what: str  # a clause about that module


def compare(whole: Results, split: Results, context: MeshDim) -> Finding | None:
    for crossing, expected in whole.blocks.items():
        if error := _largest_error(split.blocks.get(crossing, []), expected):
            return _innermost(whole, split, context, crossing.fqn, f"its output differs{_by(error)}")
    if error := _largest_error(split.outputs, whole.outputs):
        return _innermost(whole, split, context, "", f"its output differs{_by(error)}")
    floor = _FLOOR * max(map(_rms, whole.gradients.values()), default=0)
    for index, fqn in enumerate({**whole.gradients, **split.gradients}):
        zeros = torch.zeros_like(whole.gradients[fqn] if fqn in whole.gradients else split.gradients[fqn])
        if error := _error(split.gradients.get(fqn, zeros), whole.gradients.get(fqn, zeros), floor):
            what = f"the gradient of {display_path(fqn)} differs{_by(error)}"
            return Finding((3, index), fqn.rpartition(".")[0], what)
    for name, gradient in whole.input_gradients.items():
        if error := _error(split.input_gradients.get(name, torch.zeros_like(gradient)), gradient, floor):
            first = next((crossing.fqn for crossing in whole.blocks), "")
            return Finding((4, 0), first, f"the gradient of its input differs{_by(error)}")
    return None


def _innermost(whole: Results, split: Results, context: MeshDim, outer: str, what: str) -> Finding:
    """A tensor that differs as it leaves a module blames that module, and as it enters one, the module around that."""
    for index, (crossing, expected) in enumerate(whole.crossings.items()):
        if outer in ancestors(crossing.fqn)[1:] and (error := _local_error(split, crossing, expected, context)):
            entering = crossing._replace(leaves=False)
            entered = whole.crossings.get(entering)
            had_equal_input = entered is not None and _local_error(split, entering, entered, context) is not None
            if crossing.leaves and had_equal_input:
                return Finding((1, index), crossing.fqn, f"its output differs{_by(error)}")
            return Finding((1, index), _caller(whole, crossing, outer), f"what it computes differs{_by(error)}")
    return Finding((2, 0), outer, what)


def _caller(whole: Results, crossing: Crossing, outer: str) -> str:
    """Returns the nearest module above that is called, unlike a list."""
    called = {each.fqn for each in whole.crossings}
    return next(fqn for fqn in ancestors(crossing.fqn)[1:] if fqn in called or fqn == outer)


def _local_error(split: Results, crossing: Crossing, expected: torch.Tensor, context: MeshDim) -> float | None:
    """Returns None unless this rank's tensor is the whole one, or its run of the tokens."""
    actual = split.crossings.get(crossing)
    if actual is None or actual.dim() != expected.dim():
        return None
    dims = [dim for dim in range(actual.dim()) if actual.shape[dim] != expected.shape[dim]]
    if len(dims) == 1 and dims[0] < actual.dim() - 1 and actual.dim() > 2:
        expected = expected.tensor_split(context.size, dims[0])[context.rank]
    return _error(actual, expected) if actual.shape == expected.shape else None


def _largest_error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    if len(actual) != len(expected):
        return torch.inf
    return max(map(_error, actual, expected), default=0)


def _error(actual: torch.Tensor, expected: torch.Tensor, floor: float = 0) -> float:
    """Returns the relative difference, or 0 if that is within the tolerance."""
    if actual.shape != expected.shape:
        return torch.inf
    is_finite = expected.isfinite()
    if not torch.equal(actual.isfinite(), is_finite):
        return torch.inf
    difference, size = _rms((actual - expected)[is_finite]), _rms(expected)
    if difference <= TOLERANCE * size + floor:
        return 0
    return difference / size if size else torch.inf


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).square().mean().sqrt()) if tensor.numel() else 0


def _by(error: float) -> str:
    return "" if error == torch.inf else f" by {error:.1%}"
