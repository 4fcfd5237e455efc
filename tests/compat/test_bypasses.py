"""A custom Function's arguments, and a tensor that becomes another's `.data`, pass the places that we watch."""

import pytest
import torch

from shardwright._compat import bypasses


class Hollow(torch.Tensor):
    """Has no memory, as a DTensor has none."""

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Hollow()


class Other(Hollow):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor * 2


def test_a_custom_function_is_run_through_the_applier_of_its_argument():
    bypasses.apply_functions_through(Hollow, lambda apply, args, kwargs: apply(torch.ones(2)))
    assert Doubles.apply(Hollow()).tolist() == [2, 2]
    assert Doubles.apply(torch.zeros(1)).tolist() == [0]


def test_only_that_class_is_checked_as_it_becomes_a_plain_tensors_data():
    def refuse(value):
        raise ValueError("refused")

    bypasses.before_assignment_to_data(Hollow, refuse)
    plain = torch.zeros(2)
    with pytest.raises(ValueError, match="refused"):
        plain.data = Hollow()
    plain.data = torch.ones(3)
    Other().data = Hollow()
    assert plain.tolist() == [1, 1, 1]
