"""Canaries for what the `__torch_function__` of our tensor subclasses relies on."""

import torch

from shardwright._compat import subclasses


def test_the_check_passes():
    subclasses.check()


def test_a_subclass_is_told_of_edits_by_name_unless_subclasses_are_disabled():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append((subclasses.name_of(function), subclasses.reads_attribute(function)))

    tensor = torch.zeros(1).as_subclass(Watched)
    tensor.data = torch.ones(1)
    tensor[0] = 5
    torch._foreach_mul_([tensor], 5)
    with subclasses.subclasses_disabled():
        assert tensor.add(1).item() == 1
    assert seen == [("data", False), ("__setitem__", False), ("_foreach_mul_", False)]
