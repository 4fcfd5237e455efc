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


@on_ranks(2, ["fsdp"])
def test_a_group_can_keep_some_weights_and_gather_the_rest_and_be_reduced_outside_a_backward_pass(job):
    layer = nn.Linear(2, 2)
    fully_shard(layer, mesh=Mesh(sw.world(job.device_type), job.size).device_mesh)
    group = fsdp.Root(layer).own_group
    weight, bias = group.params
    weight.keep_memory()
    group.unshard()
    before = layer.weight.clone(), layer.bias.clone()
    group.reshard()
    group.postpone_all_gathers()
    group.wrap_wait_for_unshard(lambda wait: fsdp_control.gather_only(group, [bias], wait))
    with job.counting() as counts:
        group.unshard()
    assert (counts["collectives"], counts["collective_bytes"]) == (1, layer.bias.nbytes)
    assert layer.weight.equal(before[0]) and layer.bias.equal(before[1])
    group.reshard()
    weight.free()
    assert weight.unsharded().untyped_storage().nbytes() == 0

    weight.reduce_instead(torch.full((2, 2), float(job.rank), device=job.device))
    fsdp_control.reduce_and_wait(group)
    assert layer.weight.grad.to_local().tolist() == [[0.5, 0.5]] and layer.bias.grad is None
