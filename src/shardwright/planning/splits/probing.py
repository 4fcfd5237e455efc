"""Runs a model's double on made-up inputs: as a whole if it can, and otherwise the largest parts that run."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright._compat.modules import child_table
from shardwright._compat.pretrained import ATTENTION_IMPLEMENTATION
from shardwright.distributed import rng
from shardwright.paths import ancestors, join
from shardwright.planning.blocks import is_callable
from shardwright.planning.doubles.copies import Doubler
from shardwright.planning.doubles.model import SMALL
from shardwright.planning.doubles.probes import guesses
from shardwright.planning.plan import ModelPlan
from shardwright.planning.splits.flow import Call, Flow
from shardwright.planning.splits.layers import Layer, find_layers

_IMAGE_SIDES = (28, 32, 64)
_BATCH = (2, 7)  # samples and tokens, which no width is likely to be


@contextmanager
def on_the_host() -> Iterator[None]:
    """Computes in fp32 on the CPU, with the same draws on every rank, and leaves the random streams as they were."""
    streams = rng.capture()
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            rng.seed_host(0)
            yield
    finally:
        rng.restore(streams)


class Probe:
    """A double of the model, its layers, and the flows of values through it. Use it inside `on_the_host`."""

    def __init__(self, model: ModelPlan) -> None:
        doubler = Doubler(torch.device("cpu"))
        self.modules: dict[str, nn.Module] = {fqn: doubler.copy(module) for fqn, module in model.survey.by_fqn.items()}
        dense = [info for info in model.tensors if info.kind == "parameter" and info.format.castable]
        self.params = {info.fqn: doubler.copy(info.tensor) for info in dense}
        for param in self.params.values():
            if param.dim() > 2 and param.numel() <= SMALL:  # made-up ones share memory, by which a flow knows them
                param.data = param.clone()
        self.layers = find_layers(model, self.modules)
        self.flows: list[Flow] = []
        for module in self.modules.values():
            _simplify(module)
            module.training = True
        self._follow("")

    def _follow(self, fqn: str) -> None:
        module = self.modules.get(fqn)
        layers = [layer for layer in self.layers.values() if fqn in ancestors(layer.fqn)]
        if module is None or len(layers) < (2 if fqn else 1):
            return
        if is_callable(module):
            for call in _calls(module, layers[0], layers[-1]):
                flow = Flow(self.modules, self.layers, self.params)
                try:
                    flow.follow(module, call)
                except Exception:  # the model's code takes other inputs
                    continue
                self.flows.append(flow)
                return
        for name in child_table(module):
            self._follow(join(fqn, name))


def _simplify(module: nn.Module) -> None:
    """Turns off a cache, which a second run would find filled, and kernels that need a GPU."""
    if vars(module).get("gradient_checkpointing") is True:
        vars(module)["gradient_checkpointing"] = False
    settings = getattr(vars(module).get("config"), "__dict__", {})
    if settings.get("use_cache"):
        settings["use_cache"] = False
    if settings.get(ATTENTION_IMPLEMENTATION) not in (None, "sdpa"):
        settings[ATTENTION_IMPLEMENTATION] = "eager"


def _calls(module: nn.Module, first: Layer, last: Layer) -> Iterator[Call]:
    """Yields calls with tokens, with features as wide as the module's first layer or vector, and with images.

    Any further arguments are tried as more of the same, as targets and as None.
    """
    arguments = list(inspect.signature(type(module).forward).parameters.values())[1:]
    names = {each.name for each in arguments}
    positional = [each for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    others = sum(each.default is each.empty for each in positional[1:])

    inputs = []
    if rows := [inner.num_embeddings for inner in module.modules() if isinstance(inner, nn.Embedding)]:
        inputs.append((3 + torch.arange(_BATCH[0] * _BATCH[1]).view(_BATCH)) % max(rows))
    vectors = [len(param) for param in module.parameters() if param.dim() == 1]
    for width in dict.fromkeys([first.inputs, *vectors[:1]]):
        inputs += [torch.randn(*batch, width, dtype=torch.float32) for batch in (_BATCH, _BATCH[:1])]

    opening = next(inner for inner in module.modules() if next(inner.parameters(recurse=False), None) is not None)
    if isinstance(opening, nn.Conv2d):
        inputs += [torch.randn(1, opening.in_channels, side, side, dtype=torch.float32) for side in _IMAGE_SIDES]

    for x in inputs:
        keywords: list[dict[str, Any]] = [{}]
        if not x.is_floating_point():
            mask = torch.ones_like(x)
            mask[0, -1] = 0
            usual = {"attention_mask": mask, "decoder_input_ids": x}
            keywords = [{name: usual[name] for name in usual if name in names}, {}, usual]
        for kwargs in keywords:
            yield Call((x, *[x] * others), kwargs)
        if others:
            leading = x.shape[:-1] if x.is_floating_point() else x.shape
            targets = [torch.zeros(*shape, last.outputs) for shape in (leading, leading[:1])]
            targets += [torch.zeros(shape, dtype=torch.int64) for shape in (leading, leading[:1])]
            for other in (*targets, None):
                yield Call((x, *[other] * others), {})
    for guess in guesses(module):  # which have other lengths
        yield Call(*guess.plain().on(torch.device("cpu")))
