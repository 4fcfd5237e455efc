"""`deepspeed.zero.Init` can be undone."""

import torch
from torch import nn

import shardwright as sw
from harness import on_ranks
from shardwright._compat.zero_init import make_whole


@on_ranks(2, ["zero3"], ["cpu"], fresh=True)
def test_a_model_that_was_built_in_shards_becomes_an_ordinary_one(job):
    import deepspeed

    job.prepare(nn.Linear(2, 2))  # starts DeepSpeed on these ranks
    linear = nn.functional.linear
    with deepspeed.zero.Init(config_dict_or_path={"train_batch_size": 2, "zero_optimization": {"stage": 3}}):
        model = nn.LayerNorm(6)
    weight = model.weight
    assert weight.numel() == 0
    assert make_whole(model).weight is weight
    assert torch.equal(weight.float(), torch.ones(6))
    assert vars(weight) == {} and nn.functional.linear is linear
    assert sw.explain(model)
