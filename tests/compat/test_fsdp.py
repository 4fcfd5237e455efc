"""Canaries: what `_compat/fsdp.py` relies on, against stock FSDP2."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from harness import on_ranks
from shardwright._compat import fsdp
from shardwright.distributed.mesh import Mesh

canary = on_ranks(2, ["fsdp"], ["cpu"])


def sharded(job):
    """Returns a model whose first layer is the root's and whose second is a block, and its adapter."""
    torch.manual_seed(0)
    model, mesh = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), Mesh(sw.world("cpu"), job.size).device_mesh
    fully_shard(model[1], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model, fsdp.Root(model)


def test_the_check_passes_and_notices_a_method_that_is_no_longer_called(monkeypatch):
    fsdp.check()
    monkeypatch.setattr(fsdp.FSDPParamGroup, "pre_backward", lambda self: self.unshard())
    with pytest.raises(AssertionError, match="wait_for_unshard"):
        fsdp.check()


@canary
def test_the_groups_are_found_and_a_block_that_runs_first_is_not_the_root(job):
    model, root = sharded(job)
    assert root.own_group is root.groups[0]
    assert [id(param.sharded) for group in root.groups for param in group.params] == list(map(id, model.parameters()))
    model[1](torch.ones(4))
    assert not root.groups[1].is_unsharded()


@canary
def test_every_gather_and_reduction_goes_through_the_wrappers(job):
    (model, root), events = sharded(job), []

    def note(name, group, method=lambda: None):
        events.append((name, group.is_in_use(), group.is_in_backward(), group.backward_collectives()))
        method()

    block, own = root.groups[1], root.own_group
    block.wrap_wait_for_unshard(lambda wait: note("wait", block, wait))
    block.wrap_post_backward(lambda reduce: note("reduce", block, reduce))  # called by an autograd function
    own.wrap_post_backward(lambda reduce: note("root", block, reduce))  # called by the final callback
    with block.before_unshard(lambda: note("unshard", block)):
        output = model(torch.ones(4))
    output.sum().backward()
    assert events == [
        ("unshard", True, False, 0),
        ("wait", True, False, 0),
        ("wait", True, True, 1),
        ("reduce", True, True, 1),
        ("root", False, False, 2),
    ]


@canary
def test_the_unsharded_parameter_is_one_object_that_gets_the_gradient_and_keeps_its_version(job):
    (model, root), used, registered = sharded(job), [], []
    block = root.groups[1]
    weight = block.params[0]
    with pytest.raises(AttributeError):
        weight.unsharded()
    weight.wrap_registration(lambda register: (register(), registered.append(model[1].weight)))
    block.unshard()
    first, version = weight.unsharded(), weight.unsharded()._version
    block.reshard()
    assert list(map(id, registered)) == [id(first), id(weight.sharded)] and not first.untyped_storage().nbytes()
    first.register_hook(used.append)
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
    assert len(used) == 2 and weight.unsharded() is first and first._version == version


@canary
def test_the_lookup_after_loading_goes_through_the_wrapper(job):
    (model, root), lookups = sharded(job), []
    root.groups[1].params[0].wrap_lookup(lookups.append)
    model.load_state_dict({}, strict=False)
    assert len(lookups) == 1


@canary
def test_one_parameter_of_a_group_is_gathered_in_16_bits(job):
    model, root = sharded(job)
    block, expected = root.groups[1], model[1].weight.full_tensor().bfloat16()
    block.params[0].gather_in(torch.bfloat16)
    block.unshard()
    assert (model[1].weight.dtype, model[1].bias.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(model[1].weight, expected)


@canary
def test_a_gradient_that_is_handed_in_is_reduced_once_at_the_end_of_the_pass(job):
    model, root = sharded(job)
    root.groups[1].unshard()
    root.groups[1].params[1].reduce_instead(torch.full((4,), float(job.rank)))
    for _ in range(2):
        root.finish_backward()
        assert model[1].bias.grad.full_tensor().tolist() == [0.5] * 4 and model[1].weight.grad is None


@canary
def test_an_abandoned_forward_leaves_a_model_that_trains(job):
    (model, root), (expected, _) = sharded(job), sharded(job)
    with pytest.raises(RuntimeError):
        model(torch.ones(5))
    assert root.own_group.is_in_use()
    root.abandon_forward()
    root.finish_backward()
    assert not root.own_group.is_in_use()
    for each in (model, expected):
        each(torch.ones(4)).sum().backward()
    assert torch.equal(model[0].weight.grad.to_local(), expected[0].weight.grad.to_local())
