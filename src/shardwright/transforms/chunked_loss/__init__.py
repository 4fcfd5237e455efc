"""`chunked_loss=True`.

A model's *head* is its output layer. While the model runs with labels, the head returns `LazyLogits`, which record what
is done to them. Cross-entropy then replays that record on a *chunk* of rows at a time.

The modules that do so import torch's compiler, which takes a second, so only a job with the option imports them.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from shardwright.planning.plan import ModelPlan, Plan
from shardwright.transforms.chunked_loss.absent import Unchunkable
from shardwright.transforms.chunked_loss.sites import (
    CHUNKING,
    find_sites,
    require_frozen_if_quantized,
    require_outside_blocks,
)

# The proofs that wait for a model's first batch, from `prove_chunking` until `chunk_loss`.
_postponed: "weakref.WeakKeyDictionary[ModelPlan, Callable[..., Any]]" = weakref.WeakKeyDictionary()


def prove_chunking(plan: Plan) -> None:
    """Refuses the models that cannot be chunked exactly. It changes no model, and reads no weight."""
    if not plan.options.chunked_loss:
        return
    from shardwright.transforms.chunked_loss.proof import Proof

    unsuited = []
    for model in plan.models:
        try:
            sites = find_sites(model)
        except Unchunkable as error:
            unsuited.append(error)
            continue
        if plan.capabilities.shards_params or plan.options.activation_checkpointing:
            require_outside_blocks(model, sites)
        require_frozen_if_quantized(sites)
        proof = Proof(model, sites)
        if not proof.on_tokens():
            _postponed[model] = proof.on_batch
    # A reward model or a frozen encoder may come with the language model, in this call or in one of its own.
    trains = any(info.trains for model in plan.models for info in model.tensors)
    if trains and len(unsuited) == len(plan.models):
        raise unsuited[0]


def has_head(model: ModelPlan) -> bool:
    """Whether `chunk_loss` would change the model."""
    try:
        find_sites(model)
    except Unchunkable:
        return False
    return True


def chunk_loss(model: ModelPlan) -> None:
    """Has the model chunk its loss, if it has a head and takes labels. It proves nothing, and reads no weight."""
    from shardwright.transforms.chunked_loss.calls import install

    try:
        sites = find_sites(model)
    except Unchunkable:
        return
    install(sites).proof = _postponed.pop(model, None)


@contextmanager
def whole_logits(model: nn.Module) -> Iterator[None]:
    """Inside the block, the model returns its logits even if it is given labels."""
    found = {vars(module)[CHUNKING] for module in model.modules() if CHUNKING in vars(module)}
    enabled = [chunking for chunking in found if chunking.enabled]
    for chunking in enabled:
        chunking.enabled = False
    try:
        yield
    finally:
        for chunking in enabled:
            chunking.enabled = True
