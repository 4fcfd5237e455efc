"""Runs peft's own initialization again for a few adapted layers, on the host and apart from the model."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright.distributed.control import digest
from shardwright.distributed.rng import Streams
from shardwright.errors import ShardwrightError
from shardwright.loading.peft_sites import Site, bare_copy, refresh_magnitudes
from shardwright.nested import tensors_in
from shardwright.paths import display_path
from shardwright.planning.survey import survey
from shardwright.planning.tensor_info import TensorInfo

Values = dict[TensorInfo, torch.Tensor]


class Group:
    """Sites that must start together, because their bases are tied. Most groups are one layer."""

    def __init__(self, site: Site, infos: dict[int, TensorInfo]) -> None:
        self.infos = infos  # by the id of the model's tensor
        self.sites = [site]
        self.members = [
            {each.fqn: infos[id(each.tensor)] for each in _tensors(site.module) if id(each.tensor) in infos}
        ]
        base = bare_copy(site.base, lambda tensor: tensor)
        self.base = list(dict.fromkeys(infos[id(tensor)] for tensor in (*base.parameters(), *base.buffers())))
        self.own = [info for info in self.members[0].values() if info not in self.base]

    def add(self, other: "Group") -> None:
        self.sites += other.sites
        self.members += other.members
        self.base = list(dict.fromkeys(self.base + other.base))
        self.own = list(dict.fromkeys(self.own + other.own))

    def refusal(self, why: str) -> ShardwrightError:
        site = self.sites[0]
        return ShardwrightError(
            f"{display_path(site.fqn)} has an adapter of {site.method} that cannot start inside prepare(): {why}.",
            "Load the base model before peft adapts it, outside the meta device, and leave out weights=.",
        )


def _tensors(module: nn.Module) -> list[TensorInfo]:
    return survey(module, {}).tensors


class Replay:
    """A group, built anew on the given base values. They are used as they are, and may be changed in place."""

    def __init__(self, group: Group, base: Values, seed: int, watch: AbstractContextManager[Any] | None = None) -> None:
        self.group = group
        # PiSSA's randomized SVD decides the frozen base, which a checkpoint may leave out. So every run draws the same.
        self.streams = Streams(digest((0 if group.sites[0].is_pissa else seed, group.sites[0].fqn)))
        tensors = {
            info: nn.Parameter(value, requires_grad=False) if info.kind == "parameter" else value
            for info, value in base.items()
        }
        bases = [bare_copy(site.base, lambda tensor: tensors[group.infos[id(tensor)]]) for site in group.sites]
        with self._running(), watch or nullcontext():
            self.modules = [site.build(base) for site, base in zip(group.sites, bases, strict=True)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self.streams.drawing(), torch.device("cpu"), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # peft gave them when it adapted the model
            yield

    def values(self) -> Values:
        """Returns what each tensor of the model's sites would hold, those of the base too."""
        values: Values = {}
        for module, members in zip(self.modules, self.group.members, strict=True):
            made = {info.fqn: info.tensor for info in _tensors(module)}
            if {name: t.shape for name, t in made.items()} != {name: info.shape for name, info in members.items()}:
                raise self.group.refusal("on these weights peft gives it other tensors than it has")
            values |= {info: made[name].detach() for name, info in members.items()}
        return values

    def keep(self, kept: Values) -> None:
        """Gives some own tensors these values, and computes again what follows from them."""
        values = self.values()
        with self._running():
            for info, value in kept.items():
                values[info].copy_(value)
            for module in self.modules:
                refresh_magnitudes(module)


def start_without_base(group: Group, seed: int) -> Values | None:
    """Returns the group's start, or None if peft reads the base's values to make it."""
    base = {info: torch.empty(info.shape, dtype=info.tensor.dtype, device="cpu") for info in group.base}
    try:
        replay = Replay(group, base, seed, watch=_StopAtRead(base))
    except Exception:  # any other failure may be due to the empty base; if it is not, it comes again with the real one
        return None
    return replay.values()


class _StopAtRead(TorchFunctionMode):
    """Raises when a tensor is made from a base tensor. Asking for its shape, dtype or device makes none."""

    def __init__(self, base: Values) -> None:
        super().__init__()
        self.addresses = {value.data_ptr() for value in base.values()} - {0}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if tensors_in(result):
            given = [t for t in tensors_in((args, kwargs)) if t.layout == torch.strided]
            if any(tensor is not result and tensor.data_ptr() in self.addresses for tensor in given):
                raise LookupError("the base has no values")
        return result
