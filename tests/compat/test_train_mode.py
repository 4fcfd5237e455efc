"""Canaries for `_compat/train_mode.py`."""

import torch
from torch import nn

from harness import on_ranks
from shardwright._compat.train_mode import turn_off_dropout, uses_batch_statistics


@on_ranks(1, ["single"], ["cpu"], fresh=True)
def test_no_layer_of_torchs_drops_anything_afterwards(job):
    def those_that_draw():
        x, attention = torch.randn(8, 8, 8), nn.MultiheadAttention(8, 2, dropout=0.5)
        calls = {
            **dict.fromkeys([nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout(), nn.FeatureAlphaDropout()], (x,)),
            nn.Dropout2d(): (x[None],),
            nn.Dropout3d(): (x[None, :, None],),
            nn.LSTM(8, 8, 2, dropout=0.5): (x,),
            nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5): (x,),
            attention: (x, x, x),
        }
        return [not torch.equal(layer(*inputs)[0], layer(*inputs)[0]) for layer, inputs in calls.items()]

    torch.manual_seed(0)
    assert all(those_that_draw())
    turn_off_dropout()
    assert not any(those_that_draw())


def test_batch_norms_use_batch_statistics_while_they_train():
    assert all(map(uses_batch_statistics, (nn.BatchNorm2d(1), nn.LazyBatchNorm1d(), nn.SyncBatchNorm(1))))
    assert not any(map(uses_batch_statistics, (nn.BatchNorm2d(1).eval(), nn.InstanceNorm2d(1), nn.LayerNorm(1))))
