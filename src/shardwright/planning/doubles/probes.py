"""Small inputs for a double: made up from what the model shows of itself, or cut from a batch."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwright.distributed.device import CPU
from shardwright.nested import map_tensors, tensors_in

LABELS = ("labels", "shift_labels", "label", "targets", "target", "y")  # the arguments that count as labels
LENGTH = 13  # a prime, so that it is no other dimension of a model
_SHORT = 7
_LONGEST_FIXED = 1024
_TOKEN_IDS = 47


@dataclass(frozen=True, kw_only=True)
class Probe:
    """A call whose tensors are on the CPU."""

    name: str  # as an error mentions it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    length: int  # of the sequence

    def on(self, device: torch.device) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns copies of the arguments, since a forward may change them."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

        return map_tensors((self.args, self.kwargs), copy, objects=True)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """One guess at what a module takes first: token ids, or with a `width`, vectors. Running it shows if it holds."""

    module: nn.Module
    length: int
    width: int | None = None
    labels: str | None = None  # the argument that takes them

    def plain(self) -> Probe:
        """It asks for no cache, which would grow each time that a block is called."""
        return self._probe("a batch", self._values(2, self.length), use_cache=False)

    def padded(self) -> Probe:
        mask = torch.ones(2, self.length, dtype=torch.int64, device=CPU)
        mask[0, : self.length // 3] = mask[1, -(self.length // 4) :] = 0
        return self._probe("a padded batch", self._values(2, self.length), attention_mask=mask)

    def packed(self) -> Probe:
        """Two documents in one row. With a cache, transformers would take them for one."""
        positions, first = torch.arange(self.length, device=CPU)[None], self.length // 3
        positions[:, first:] -= first
        return self._probe("a packed batch", self._values(1, self.length), position_ids=positions, use_cache=False)

    def crowded(self, ranks: int) -> Probe:
        """Mostly one token, so that a router fills an expert. The ranks divide its length."""
        values = self._values(3, ranks * (_SHORT if self.length >= LENGTH else math.ceil(self.length / ranks) - 1))
        values[:2] = values[0, 0].clone()
        return self._probe("a batch that repeats one token", values)

    def _values(self, rows: int, length: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(length)
        if self.width:
            return torch.randn(rows, length, self.width, generator=generator, dtype=torch.float32, device=CPU)
        ids = max(each.num_embeddings for each in self.module.modules() if isinstance(each, nn.Embedding))
        return torch.randint(min(ids - 1, 3), min(ids, _TOKEN_IDS), (rows, length), generator=generator, device=CPU)

    def _probe(self, name: str, values: torch.Tensor, **extras: Any) -> Probe:
        kwargs = {key: value for key, value in extras.items() if _takes(self.module, key)}
        if self.labels:
            kwargs[self.labels] = values.clone()
            if "attention_mask" in kwargs and self.labels == "labels":
                kwargs[self.labels][kwargs["attention_mask"] == 0] = -100
        return Probe(name=name, args=(values,), kwargs=kwargs, length=values.shape[1])


def _arguments(module: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(type(module).forward).parameters.values())[1:]


def _takes(module: nn.Module, name: str) -> bool:
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in _arguments(module))


def guesses(module: nn.Module, length: int = LENGTH) -> Iterator[Inputs]:
    """Yields what the module may take, the likeliest first. Its table of positions may be short, or be added whole."""
    sizes = [size for tensor in (*module.parameters(False), *module.buffers(False)) for size in tensor.shape[-2:-1]]
    sizes += [each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)]
    lengths = dict.fromkeys([length, _SHORT, *(size for size in sorted(sizes) if 4 <= size <= _LONGEST_FIXED)])
    named = [each.name for each in _arguments(module)[1:] if each.name in LABELS]
    labels = named[0] if named else "labels" if _takes(module, "labels") else None
    widths = [size for param in list(module.parameters())[:3] for size in param.shape[-1:]]
    for each in lengths:
        if any(isinstance(inner, nn.Embedding) for inner in module.modules()):
            for name in dict.fromkeys([labels, None]):
                yield Inputs(module=module, length=each, labels=name)
        for width in dict.fromkeys(widths):
            yield Inputs(module=module, length=each, width=width)


def corners(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], length: int = LENGTH) -> Iterator[Probe]:
    """Yields ever larger parts of a batch: some tokens of two samples, those samples, and all of it."""
    tensors = tensors_in((args, kwargs), objects=True)
    rows, whole = next((tensor.shape[:2] for tensor in tensors if tensor.dim() > 1), (0, 0))

    def samples(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:2] if tensor.shape[:1] == (rows,) else tensor

    def tokens(tensor: torch.Tensor) -> torch.Tensor:
        return samples(tensor)[:, :length] if tensor.shape[:2] == (rows, whole) else samples(tensor)

    def everywhere(tensor: torch.Tensor) -> torch.Tensor:  # as in a square mask
        return samples(tensor)[tuple(slice(length if size == whole else None) for size in tensor.shape)]

    def part(cut: Any, kept: int) -> Probe:
        def on_host(tensor: torch.Tensor) -> torch.Tensor:
            tensor = cut(tensor).detach()
            if tensor.is_meta:
                return torch.ones(tensor.shape, dtype=tensor.dtype, device=CPU)
            tensor = tensor.to(CPU, memory_format=torch.contiguous_format, copy=True)
            is_ignored = tensor.dtype == torch.int64 and bool((tensor[..., 1:] < 0).all() if tensor.dim() else False)
            return tensor.clamp(min=0) if is_ignored else tensor  # a loss of 0 / 0 would prove nothing

        new_args, new_kwargs = map_tensors((args, kwargs), on_host, objects=True)
        return Probe(name=name, args=new_args, kwargs=new_kwargs, length=kept)

    if whole > length:
        yield part(tokens, length)
        yield part(everywhere, length)
    yield part(samples, whole)
    yield part(lambda tensor: tensor, whole)
