"""Canaries: what `_compat/fsdp_control.py` relies on, against stock FSDP2."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from harness import on_ranks
from shardwright._compat import fsdp, fsdp_control
from shardwright.distributed.mesh import Mesh


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_rank_can_join_the_collectives_of_a_module_that_it_does_not_run(job):
    layer, announced = nn.Linear(2, 2, bias=False), []
    fully_shard(layer, mesh=Mesh(sw.world("cpu"), job.size).device_mesh)
    root = fsdp.Root(layer)
    group = root.own_group
    group.before_all_gather(lambda: announced.append(group.is_unsharded()))
    if job.rank == 0:
        layer(torch.ones(2)).sum().backward()
    else:
        fsdp_control.join_all_gather(group)
        assert not group.is_unsharded()
        group.params[0].reduce_instead(torch.zeros(2, 2))
        with fsdp_control.out_of_turn(group) as reduce:
            reduce()
        assert group.backward_collectives() == 0
        root.finish_backward()
    assert announced == ([False] if job.rank == 0 else [])
    assert layer.weight.grad.to_local().tolist() == [[0.5, 0.5]]

    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: fsdp_control.begin_backward_of(layer))
    leaf.register_hook(lambda _: announced.append(group.is_in_backward() and group.is_unsharded()))
    leaf.backward()
    assert announced[-1] and not group.is_unsharded()
