"""What following a backward pass by its gradients relies on."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from shardwright._compat import autograd


def test_an_inner_pass_has_a_number_of_its_own():
    leaf, x, numbers = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    for tensor in (leaf, x):
        tensor.register_hook(lambda _: numbers.append(autograd.pass_id()))
    checkpoint(lambda value: value * leaf, x, use_reentrant=True).backward()
    assert len(set(numbers)) == 2 and -1 not in numbers and not autograd.in_backward()


def test_a_pass_that_raises_drops_its_callbacks_unrun():
    leaf, ran, references = torch.ones(1, requires_grad=True), [], []

    def queue_and_fail(_):
        def callback():
            ran.append(True)

        references.append(weakref.ref(callback))
        autograd.queue_callback(callback)
        del callback
        raise MemoryError

    leaf.register_hook(queue_and_fail)
    with pytest.raises(MemoryError):
        leaf.sum().backward()
    gc.collect()
    assert not ran and references[0]() is None


def test_the_accumulator_of_a_frozen_leaf_serves_once_it_is_unfrozen():
    leaf = torch.ones(1)
    node = autograd.accumulator_of(leaf)
    node.register_prehook(lambda gradients: (gradients[0] * 5,))
    loss = leaf.requires_grad_().sum()
    loss.backward()
    assert leaf.grad.item() == 5 and autograd.leaf_of(node) is leaf and autograd.leaf_of(loss.grad_fn) is None
