"""Autograd numbers its nodes."""

import torch

from shardwright._compat import graph


def test_a_later_node_has_a_higher_number():
    leaf = torch.ones((), requires_grad=True)
    first, second = leaf.neg(), leaf.sin()
    assert graph.number_of(first.grad_fn) < graph.number_of(second.grad_fn) < graph.next_node_number()
