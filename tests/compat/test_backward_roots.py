"""Every way to call `backward` still enters autograd's engine through the function that we wrap."""

from contextlib import nullcontext

import torch
from torch.autograd import backward

from shardwright._compat.backward_roots import extend_backward


def test_backward_gains_roots_and_autograd_grad_does_not(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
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
