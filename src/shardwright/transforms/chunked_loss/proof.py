"""Compares the chunked loss and its gradients with the model's own, on the model's double and a few tokens.

No other rank takes part, and the model itself does not run. A model that takes tokens is proved at `prepare`. One that
needs other inputs, such as audio, is proved on a corner of its first batch.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwright.distributed import rng
from shardwright.nested import map_tensors, tensors_in
from shardwright.paths import ancestors
from shardwright.planning.doubles.copies import Doubler
from shardwright.planning.doubles.made_up import Hankel
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.chunked_loss.absent import Unchunkable, unchunkable
from shardwright.transforms.chunked_loss.calls import install
from shardwright.transforms.chunked_loss.sites import Sites, label_positions, labels_in, layers_of

_CPU = torch.device("cpu")
_TOKENS = 8  # of each sample
_TOLERANCE = 1e-3  # of a tensor's largest element, in fp32, where TF32 may be on
_DEPTHS = (0, 1, None)  # Blocks have no part in what is proved, so the double has as few as it can run with.

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Proof:
    """Keeps a double from before the model was sharded."""

    def __init__(self, model: ModelPlan, sites: Sites) -> None:
        doubler = Doubler(torch.device("meta"))
        self.sites = _sites_in(doubler, sites)
        needed = {fqn for head in sites.heads for fqn in ancestors(head)}
        self.blocks = [doubler.copy(model.survey.by_fqn[fqn]) for fqn in model.blocks if fqn not in needed]
        self.failure = ""  # why the double last failed to run

    def on_tokens(self) -> bool:
        """Returns whether the model runs on made-up tokens, and so is proved."""
        classes = min(getattr(layers_of(head)[0], "out_features", 1) for head in self.sites.heads.values())
        tokens = (3 + 5 * torch.arange(2 * _TOKENS, device=_CPU).view(2, -1)) % min(classes, 47)
        name = next(iter(label_positions(type(self.sites.entries[0]).forward)))
        # With all its blocks, a large model that takes no tokens might need minutes to find that out.
        return any(self._compare(0, ((tokens,), {name: tokens}), _CPU, depth) for depth in _DEPTHS[:2])

    def on_batch(self, entry: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        labels = labels_in(label_positions(type(self.sites.entries[entry]).forward), args, kwargs)
        like = next(iter(tensors_in((labels, args, kwargs))), torch.empty(0))
        for call in _corners((args, kwargs), like.shape):
            if any(self._compare(entry, call, like.device, depth) for depth in _DEPTHS):
                return
        cause = f"a copy of it with made-up weights fails on this batch, so nothing can be proved ({self.failure})"
        raise unchunkable(self.sites.name, cause)

    def _compare(self, entry: int, call: Call, device: torch.device, depth: int | None) -> bool:
        """Returns False if the double cannot compute its own loss, and raises if the chunked one differs."""
        with _apart(device):
            streams = rng.capture(device)
            try:
                expected = self._results(entry, call, device, depth, chunked=False)
            except Exception as error:
                self.failure = f"{type(error).__name__}: {error}"
                return False
            rng.restore(streams, device)
            try:
                actual = self._results(entry, call, device, depth, chunked=True)
            except Unchunkable:
                raise
            except Exception as error:
                cause = f"its code needs the logits as a tensor ({type(error).__name__}: {error})"
                raise unchunkable(self.sites.name, cause) from error
        for what in dict.fromkeys([*expected, *actual]):
            if not _agree(actual.get(what), expected.get(what)):
                raise unchunkable(self.sites.name, f"in a trial, {what} differed from the model's own")
        return True

    def _results(
        self, entry: int, call: Call, device: torch.device, depth: int | None, chunked: bool
    ) -> dict[str, torch.Tensor]:
        """Runs a new double, since a forward may change its modules and its inputs."""
        sites = _sites_in(Doubler(device, self.blocks, depth), self.sites)
        for layer in (layer for head in sites.heads.values() for layer in layers_of(head)):
            for param in layer.parameters():
                if not isinstance(param, Hankel):  # or else each product would make this copy
                    param.data = param.data.contiguous()
        if chunked:
            install(sites)
        module = sites.entries[entry]
        for inner in module.modules():
            inner.training = True
            if vars(inner).get("gradient_checkpointing") is True:  # the reentrant kind refuses `autograd.grad`
                vars(inner)["gradient_checkpointing"] = False
        args, kwargs = map_tensors(call, _own_copy)
        outputs = [each for each in tensors_in(module(*args, **kwargs)) if each.is_floating_point()]
        widths = {layers_of(head)[0].out_features for head in sites.heads.values()}
        losses = [each for each in outputs if each.dim() == 0]
        losses = losses or [each for each in outputs if each.shape[-1] not in widths][:1]  # one for each token
        if not (chunked or all(loss.isfinite().all() for loss in losses)):
            raise FloatingPointError("its loss is not finite")
        results = {f"the loss{f' at {index}' if index else ''}": loss.detach() for index, loss in enumerate(losses)}
        trained = [param for param in module.parameters() if param.requires_grad]
        if trained and (roots := [loss.sum() for loss in losses if loss.requires_grad]):
            gradients = torch.autograd.grad(roots, trained, allow_unused=True)
            if found := [gradient.to_dense().flatten() for gradient in gradients if gradient is not None]:
                results["the gradient"] = torch.cat(found)  # as one, since some are zero but for rounding
        return results


def _sites_in(doubler: Doubler, sites: Sites) -> Sites:
    entries: list[nn.Module] = [doubler.copy(entry) for entry in sites.entries]
    return replace(sites, entries=entries, heads={fqn: doubler.copy(head) for fqn, head in sites.heads.items()})


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """Computes gradients in fp32 whatever the caller's modes are, and leaves the random streams as they were."""
    streams = rng.capture(device)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        rng.restore(streams, device)


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _corners(call: Call, labels: torch.Size) -> Iterator[Call]:
    """Yields ever larger parts of a batch: some tokens of two samples, the samples, and all.

    Each comes again with labels for the tokens that have none, since a loss of 0 / 0 would prove nothing.
    """

    def samples(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:2] if tensor.dim() and tensor.shape[:1] == labels[:1] else tensor

    def tokens(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:2, :_TOKENS] if len(labels) > 1 and tensor.shape[:2] == labels[:2] else samples(tensor)

    def labelled(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clamp(min=0) if tensor.dtype == torch.int64 else tensor

    for cut in (tokens, samples, lambda tensor: tensor):
        corner = map_tensors(call, cut)
        yield corner
        yield map_tensors(corner, labelled)


def _agree(actual: torch.Tensor | None, expected: torch.Tensor | None) -> bool:
    if actual is None or expected is None or actual.shape != expected.shape:
        return False
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    return torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
