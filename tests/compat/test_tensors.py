"""Writes are seen, the foreach kernels compute what the plain ones do, and a swap keeps a tensor's identity."""

import weakref

import pytest
import torch
from torch import nn

from shardwright._compat import tensors


@pytest.mark.parametrize(
    "write", [lambda t: t.add_(1), lambda t: t.data.add_(1), lambda t: t[0].data.zero_(), lambda t: t.numpy()]
)
def test_any_write_takes_the_mark_off_and_a_read_does_not(write):
    tensor = torch.ones(4)
    assert tensors.mark_copy_on_write(tensor)
    assert (tensor * 2).sum() == 8 and tensors.is_copy_on_write(tensor)
    write(tensor)
    assert not tensors.is_copy_on_write(tensor)


def test_a_view_shares_the_version_and_data_does_not():
    tensor = torch.ones(4)
    before = tensors.version_of(tensor)
    tensor.data.add_(1)
    assert tensors.version_of(tensor) == before
    tensor[:2].add_(1)
    assert tensors.version_of(tensor) == before + 1


def test_a_tensor_that_notes_its_data_computes_as_a_plain_one():
    tensor = torch.ones(2).as_subclass(tensors.NotesData)
    tensors.NotesData.used.discard(id(tensor))
    assert type(tensor + 1) is torch.Tensor and id(tensor) not in tensors.NotesData.used
    tensor.data.add_(1)
    assert id(tensor) in tensors.NotesData.used and tensor.tolist() == [2, 2]


def test_a_swapped_parameter_keeps_its_class_attributes_and_references():
    param = nn.Parameter(torch.empty(2, device="meta"))
    param.note, reference = "kept", weakref.ref(param)
    tensors.swap_contents(param, torch.ones(2, requires_grad=True))
    (param * 3).sum().backward()
    assert type(param) is nn.Parameter and reference().note == "kept" and param.grad.tolist() == [3, 3]


def test_norms_of_16_bit_tensors_are_summed_in_the_wider_dtype():
    large = [torch.full((4,), 60000.0, dtype=torch.float16)]
    assert tensors.norm_of_each(large, 2, torch.float32)[0].item() == 120000
    tensors.multiply_each_(large, torch.tensor(0.5))
    assert large[0].tolist() == [30000] * 4


def test_sparse_entries_come_as_they_are():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in tensors.uncoalesced_entries(sparse)] == [[[1, 1]], [2, 3]]
