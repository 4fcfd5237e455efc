"""Small inputs for a double: made up from what the model shows of itself, or cut from a batch."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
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
    batch_first: bool = True

    def plain(self) -> Probe:
        """It asks for no cache, which would grow each time that a block is called."""
        return self._probe("a batch", self._values(2, self.length), use_cache=False)

    def padded(self) -> Probe:
        """One row is padded on the left, and one on the right."""
        mask = torch.ones(2, self.length, dtype=torch.int64, device=CPU)
        mask[0, : self.length // 3] = mask[1, self.length - self.length // 4 :] = 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        values = self._values(2, self.length)
        return self._probe("a padded batch", values, attention_mask=mask, position_ids=positions, use_cache=False)

    def packed(self) -> Probe:
        """Two documents share one row. With a cache, transformers would take them for one."""
        positions, first = torch.arange(self.length, device=CPU)[None], self.length // 3
        positions[:, first:] -= first
        return self._probe("a packed batch", self._values(1, self.length), position_ids=positions, use_cache=False)

    def crowded(self) -> Probe:
        """Most tokens are the same, so that a router fills an expert."""
        values = self._values(3, self.length)
        values[:2] = values[0, 0].clone()
        return self._probe("a batch that repeats one token", values, use_cache=False)

    def _values(self, rows: int, length: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(length)
        if self.width:
            return torch.randn(rows, length, self.width, generator=generator, dtype=torch.float32, device=CPU)
        ids = next(each.num_embeddings for each in self.module.modules() if isinstance(each, nn.Embedding))
        tokens = torch.randint(min(ids - 1, 3), min(ids, _TOKEN_IDS), (rows, length), generator=generator, device=CPU)
        for config in getattr(self.module, "peft_config", {}).values():  # activated LoRA is off before these tokens
            invocation = (getattr(config, "alora_invocation_tokens", None) or [])[: length - length // 3]
            tokens[:, length // 3 : length // 3 + len(invocation)] = torch.tensor(invocation, device=CPU)
        return tokens

    def _probe(self, name: str, values: torch.Tensor, **extras: Any) -> Probe:
        kwargs = {key: value for key, value in extras.items() if _takes(self.module, key)}
        if self.labels:
            kwargs[self.labels] = values.clone()
            if "attention_mask" in kwargs and self.labels == "labels":
                kwargs[self.labels][kwargs["attention_mask"] == 0] = -100
        if not any(isinstance(kwargs.get(key), torch.Tensor) for key in extras) and len(values) < 3:
            name = "a batch"
        first = values if self.batch_first else values.transpose(0, 1).contiguous()
        return Probe(name=name, args=(first,), kwargs=kwargs, length=values.shape[1])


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


@dataclass(frozen=True, kw_only=True)
class Corner:
    """Two samples of a batch, at a length of our choice. Without one, they keep their own."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    length: int | None
    everywhere: bool = False  # every dimension that is as long as the sequence is one, as in a square mask
    rows: int | None = 2
    batch_first: bool = True

    def plain(self) -> Probe:
        tensors = tensors_in((self.args, self.kwargs), objects=True)
        sizes = next((tensor.shape[:2] for tensor in tensors if tensor.dim() > 1), (0, 0))
        rows, whole = sizes if self.batch_first else sizes[::-1]

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            is_turned = not self.batch_first and tensor.shape[:2] == sizes
            tensor = tensor.detach().transpose(0, 1) if is_turned else tensor.detach()
            shape = tensor.shape
            if shape[:1] == (rows,) and not (self.everywhere and rows == whole):
                tensor = tensor[: self.rows]
            for dim, size in enumerate(shape):
                if self.length and size == whole and (self.everywhere or (dim == 1 and shape[0] in (1, rows))):
                    tensor = tensor.index_select(dim, torch.arange(self.length, device=tensor.device) % whole)
            return _on_host(tensor.transpose(0, 1) if is_turned else tensor)

        args, kwargs = map_tensors((self.args, self.kwargs), cut, objects=True)
        return Probe(name=self.name, args=args, kwargs=kwargs, length=self.length or whole)

    def crowded(self) -> Probe:
        """The first sample repeats its first token."""
        probe = self.plain()
        first = next(iter(tensors_in((probe.args, probe.kwargs), objects=True)), None)
        if first is not None and first.dim() > 1 and first.numel():
            (first if self.batch_first else first.transpose(0, 1))[0] = first[0, 0].clone()
        return probe


def corners(name: str, args: Any, kwargs: Any, length: int, batch_first: bool) -> list[Corner]:
    """Returns ever larger parts of a batch. Running them shows which is a batch itself."""
    small = Corner(name=name, args=args, kwargs=kwargs, length=length, batch_first=batch_first)
    return [small, replace(small, everywhere=True), replace(small, length=None), replace(small, length=None, rows=None)]


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return torch.ones(tensor.shape, dtype=tensor.dtype, device=CPU)
    tensor = tensor.to(CPU, memory_format=torch.contiguous_format, copy=True)
    is_ignored = tensor.dtype == torch.int64 and tensor.dim() > 1 and bool((tensor[:, 1:] < 0).all())
    return tensor.clamp(min=0) if is_ignored else tensor  # labels for a loss of 0 / 0 would prove nothing
