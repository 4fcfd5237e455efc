"""How torch keeps a leaf's gradient hooks."""

import torch

from shardwright._compat import gradient_hooks
from shardwright._compat.tensors import swap_contents


def test_a_swap_loses_hooks_until_they_are_reconnected():
    leaf, seen = torch.empty(2, device="meta", requires_grad=True), []
    leaf.register_hook(torch.neg)
    leaf.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.tolist()))
    swap_contents(leaf, torch.ones(2, requires_grad=True))
    leaf.sum().backward()
    assert (leaf.grad.tolist(), seen) == ([1, 1], [])
    leaf.grad = None
    gradient_hooks.reconnect(leaf)
    leaf.sum().backward()
    assert seen == [[-1, -1]]


def test_an_engines_own_hook_runs_after_the_dispatcher_and_can_be_removed():
    leaf, seen = torch.ones(1, requires_grad=True), []
    table = gradient_hooks.divert(leaf, gradient_hooks.POST_ACCUMULATE)
    own = leaf.register_post_accumulate_grad_hook(lambda _: seen.append("engine"))
    table.on_register = lambda _: seen.append("registered")
    leaf.register_post_accumulate_grad_hook(lambda _: seen.append("script"))
    table.dispatch_to(lambda _: seen.append("dispatcher"))
    leaf.sum().backward()
    own.remove()
    leaf.sum().backward()
    assert seen == ["registered", "dispatcher", "engine", "dispatcher"]
