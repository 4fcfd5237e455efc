"""Canaries for `_compat/process_groups.py`, and for the public calls that set a timeout and find the store."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from harness import on_ranks
from shardwright._compat.process_groups import all_groups, timeout_of
from shardwright.distributed.groups import backend_for, set_timeout


@on_ranks(2, devices=["cpu", "sim"])
def test_a_new_group_is_listed_and_tells_the_timeout_that_it_was_last_given(job):
    sw.world(job.device_type)
    group = dist.new_group(backend=backend_for(job.device_type), timeout=timedelta(seconds=77))
    assert {dist.group.WORLD, group} <= set(all_groups()) and timeout_of(group) == 77
    set_timeout(group, 99)  # the shortest is read, so every backend must have taken it
    assert timeout_of(group) == 99
    dist.destroy_process_group(group)
    assert group not in all_groups()


@on_ranks(2, devices=["cpu"])
def test_the_default_groups_store_is_shared_by_the_ranks(job):
    sw.world("cpu")
    store = dist.group.WORLD.get_group_store()
    store.set(f"{job.folder}/{job.rank}", str(job.rank))
    assert int(store.get(f"{job.folder}/{1 - job.rank}")) == 1 - job.rank


def test_a_timeout_that_the_backend_cannot_take_is_not_dropped_silently(capfd):
    from torch._C._distributed_c10d import Backend, FakeProcessGroup

    def group_of(backend):
        group = dist.ProcessGroup(dist.HashStore(), 0, 1)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        return group

    if torch.__version__ < "2.14.0.dev0":
        with pytest.warns(UserWarning, match="timeout=5 could not be set"):
            set_timeout(group_of(FakeProcessGroup._create_internal(0, 1)), 5)
    else:  # torch's fake backend now takes a timeout, and torch itself reports one that does not
        backend = type("Plain", (Backend,), {"getBackendName": lambda _: "plain"})(0, 1)
        set_timeout(group_of(backend), 5)
        assert "does not support setting timeout" in capfd.readouterr().err
