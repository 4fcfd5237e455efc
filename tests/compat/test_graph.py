"""Autograd numbers its nodes, and starts every backward pass in one function."""

import torch

from shardwright._compat import graph


def test_each_kind_of_backward_pass_shows_its_roots(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    leaf, seen = torch.ones((), requires_grad=True), []
    graph.before_every_backward(seen.append)
    first, second = leaf.neg(), leaf.sin()
    first.backward()
    torch.autograd.grad(second, leaf)
    leaf.backward()
    assert seen == [[first.grad_fn], [second.grad_fn], []]
    assert graph.number_of(first.grad_fn) < graph.number_of(second.grad_fn) < graph.next_node_number()
