"""Canaries: the operators that are run on shards give there what they give on a full tensor."""

import pytest
import torch

from shardwright._compat import operators, subclasses

FULL = torch.rand(4, 3, generator=torch.Generator().manual_seed(0)) + 0.1


def test_the_check_passes():
    assert operators.check() is None


def test_every_listed_name_is_an_operator():
    listed = operators.ELEMENTWISE | operators.ELEMENTWISE_IN_PLACE | operators.REDUCTIONS | operators.TEMPLATES.keys()
    assert {name for name in listed if not (hasattr(torch.Tensor, name) or hasattr(torch, name))} == {
        "linalg_vector_norm"
    }
    assert subclasses.name_of(torch.linalg.vector_norm) == "linalg_vector_norm"


@pytest.mark.parametrize("name", sorted(operators.REDUCTIONS - {"linalg_vector_norm"}))
def test_a_reduction_of_the_shards_results_is_that_of_the_tensor(name):
    reduce = getattr(torch, name)
    torch.testing.assert_close(reduce(torch.stack([reduce(shard) for shard in FULL.split(3)])), reduce(FULL))


def test_an_allowed_subclass_takes_the_foreach_kernels():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(subclasses.name_of(function))
            return super().__torch_function__(function, types, args, kwargs)

    operators.allow_foreach(Watched)
    torch.nn.utils.get_total_norm([FULL.as_subclass(Watched)])
    assert operators.FOREACH_NORM in seen
