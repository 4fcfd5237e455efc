"""Finds a model's heads, and the modules that take its labels. The proof and each call check what is found here."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardwright.errors import listing
from shardwright.paths import ancestors, display_path
from shardwright.planning.doubles.copies import is_quantized
from shardwright.planning.doubles.probes import LABELS
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.chunked_loss.absent import unchunkable

CHUNKING = "_shardwright_chunking"  # the attribute of a module that takes labels
_WRAPPED = ("base_layer", "original_module")  # the children under which peft keeps the layer that it adapts


@dataclass(frozen=True, kw_only=True)
class Sites:
    name: str  # of the model's class
    heads: dict[str, nn.Module]  # by FQN. Each is a Linear, or peft's wrapper around one.
    entries: list[nn.Module]  # the modules above a head whose forward takes labels, outermost first


def find_sites(model: ModelPlan) -> Sites:
    modules, name = model.survey.by_fqn, type(model.survey.root).__name__
    heads = _declared_heads(modules) or _last_layer(modules)
    if not heads:
        raise unchunkable(name, "it has no output layer that is an nn.Linear", "Compute the logits with one")
    above = {fqn for head in heads for fqn in ancestors(head)} - heads.keys()
    entries = [module for fqn, module in modules.items() if fqn in above and label_positions(type(module).forward)]
    if not entries:
        raise unchunkable(
            name,
            f"its forward takes no labels, which is an argument named one of {listing(LABELS)}",
            "Give it one, and call F.cross_entropy inside the forward",
        )
    return Sites(name=name, heads=heads, entries=entries)


def require_outside_blocks(model: ModelPlan, sites: Sites) -> None:
    """A block's weights are freed when it returns, and it is recomputed when the call with labels is over."""
    for fqn, head in sites.heads.items():
        is_plain = layers_of(head) == [head] and not is_quantized(head)
        for block in model.blocks:
            if block in ancestors(fqn) and not (block == fqn and is_plain):
                cause = f"its head, {display_path(fqn)}, is in the block {display_path(block)}"
                raise unchunkable(sites.name, cause, "Name other modules with blocks=")


def require_frozen_if_quantized(sites: Sites) -> None:
    """Each chunk runs a quantized layer's own forward, and takes only the gradient of its input."""
    for fqn, head in sites.heads.items():
        for layer in filter(is_quantized, layers_of(head)):
            if any(param.requires_grad for param in layer.parameters()):
                cause = f"its head, {display_path(fqn)}, is quantized and has a bias that trains"
                raise unchunkable(sites.name, cause, "Freeze the bias")


def layers_of(head: nn.Module) -> list[nn.Module]:
    """Returns the head's linear layers that are as wide as the logits, such as its base and LoRA's second matrix."""
    layers = _linear_layers(head)
    return [layer for layer in layers if layer.out_features == layers[0].out_features]


def _linear_layers(module: nn.Module) -> list[nn.Module]:
    """peft's layer for trainable tokens is one itself, since it multiplies by an edited copy of its base's weight."""
    children = dict(module.named_children())
    if isinstance(children.get("base_layer"), nn.Linear) and "trainable_tokens_delta" in children:
        return [module]
    inner = [layer for child in children.values() for layer in _linear_layers(child)]
    return [module, *inner] if isinstance(module, nn.Linear) else inner


def label_positions(forward: Callable[..., Any]) -> dict[str, int | None]:
    """Returns the arguments of a class's forward that are labels, each with its position after `self`, if any."""
    arguments = list(inspect.signature(forward).parameters.values())[1:]
    return {
        argument.name: None if argument.kind is argument.KEYWORD_ONLY else position
        for position, argument in enumerate(arguments)
        if argument.name in LABELS
    }


def labels_in(positions: Mapping[str, int | None], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Returns the labels of a call, or None."""
    given = [args[position] for position in positions.values() if position is not None and position < len(args)]
    return next((value for value in (*given, *map(kwargs.get, positions)) if value is not None), None)


def _declared_heads(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Asks the outermost transformers models. Those inside them may name a layer that is never called."""
    fqns = {module: fqn for fqn, module in modules.items()}
    heads: dict[str, nn.Module] = {}
    answered: set[str] = set()
    for fqn, module in modules.items():
        ask = getattr(type(module), "get_output_embeddings", None)
        if ask is not None and answered.isdisjoint(ancestors(fqn)):
            head = ask(module)
            if isinstance(head, nn.Module) and head in fqns and layers_of(head):
                heads[fqns[head]] = head
                answered.add(fqn)
    return heads


def _last_layer(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Takes the last Linear with an output for each row of the largest embedding, or else the last of all."""
    wrappers = {fqn for fqn, module in modules.items() if any(name in _WRAPPED for name, _ in module.named_children())}
    widths = {}
    for fqn, module in modules.items():
        is_layer = isinstance(module, nn.Linear) or fqn in wrappers
        if fqn and is_layer and wrappers.isdisjoint(set(ancestors(fqn)) - {fqn}) and (layers := layers_of(module)):
            widths[fqn] = layers[0].out_features
    rows = max((module.num_embeddings for module in modules.values() if isinstance(module, nn.Embedding)), default=0)
    candidates = [fqn for fqn, width in widths.items() if width == rows] or list(widths)
    return {fqn: modules[fqn] for fqn in candidates[-1:]}
