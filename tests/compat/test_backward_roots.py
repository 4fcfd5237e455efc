"""Every way to call `backward` still enters autograd's engine through the function that we wrap."""

from contextlib import nullcontext

import pytest
import torch
from torch.autograd import backward

from shardwright._compat.backward_roots import before_every_backward, extend_backward, observe_backward


@pytest.fixture(autouse=True)
def stock_entry(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd.graph._engine_run_backward)


def test_each_kind_of_backward_pass_shows_its_roots():
    leaf, seen = torch.ones((), requires_grad=True), []
    before_every_backward(seen.append)
    first, second, added = leaf.neg(), leaf.sin(), leaf.cos()
    first.backward()
    torch.autograd.grad(second, leaf)
    extend_backward(lambda *_: nullcontext([added]))
    leaf.backward()
    assert seen == [[first.grad_fn], [second.grad_fn], [added.grad_fn]]


def test_an_observer_sees_the_roots_and_gradients_of_backward_alone():
    leaf, seen = torch.ones(2, requires_grad=True), []
    observe_backward(lambda tensors: nullcontext(seen.append([each.tolist() for each in tensors])))
    torch.autograd.grad(leaf.sum(), leaf)
    leaf.sum().backward()
    leaf.neg().backward(torch.tensor([3.0, 4.0]))
    assert seen == [[2, 1], [[-1, -1], [3, 4]]]


def test_backward_gains_roots_and_autograd_grad_does_not():
    used, unused, retained = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []

    def extension(roots, retain_graph):
        retained.append(retain_graph)
        return nullcontext([unused * 2])

    extend_backward(extension)
    torch.autograd.grad(used.sum(), used)
    assert unused.grad is None
    used.sum().backward()
    backward([used.sum()], retain_graph=True)
    assert retained == [False, True] and (used.grad, unused.grad) == (2, 0)
