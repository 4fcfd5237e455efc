"""Canaries for the base of a view."""

import torch

from shardwright._compat import views


def test_the_check_passes():
    views.check()


def test_each_way_to_split_a_batch_keeps_its_base():
    batch = torch.zeros(4, 2)
    pieces = [*batch.chunk(2), *batch.split(3), batch[1:, 0], batch.view(2, 2, 2)[1]]
    assert all(views.base_of(piece) is batch for piece in pieces)
    assert views.base_of(batch[[0, 1]]) is not batch
