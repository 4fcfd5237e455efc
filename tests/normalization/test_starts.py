"""All ranks start from rank 0's weights, wherever theirs differ, and only what differs is sent."""

from unittest import mock

import torch
from torch import nn

from harness import assert_close, on_ranks
from shardwright.distributed.fingerprint import fingerprint
from shardwright.loading import place


def layers():
    """The first weight is large enough to be compared shard by shard on four ranks."""
    return nn.Sequential(nn.Linear(1024, 516), nn.Linear(516, 8))


def assert_only_kept_differences_are_sent(job, shard_size, /, **options):
    expected = job.build_alone(layers).state_dict()
    rows = 516 // shard_size
    for rank in range(1, job.size):
        for shard in range(shard_size):
            model = job.build_alone(layers)
            if job.rank == rank:
                model[0].weight.data[(shard + 1) * rows - 1, -1] += 1
            with mock.patch.object(place._Stager, "send", autospec=True, side_effect=place._Stager.send) as send:
                model = job.prepare(model, **options)
            sent = [call.args[1].path for call in send.call_args_list]
            assert sent == (["0.weight"] if shard == rank % shard_size else [])
            assert_close(job.weights(model), expected, 0)


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_one_element_that_a_rank_keeps_is_replaced_by_that_of_rank_0(job):
    assert_only_kept_differences_are_sent(job, 2 if job.shards_weights else 1)


@on_ranks(4, ["fsdp"], ["cpu"], shard_size=[2, 4])
def test_so_it_is_in_every_shard_and_every_replica(job, shard_size):
    assert_only_kept_differences_are_sent(job, shard_size, shard_size=shard_size)


@on_ranks(1, ["single"])
def test_a_checksum_sees_every_part_of_a_tensor_and_not_where_it_lies(job):
    data = torch.randint(255, (8 * 1021 * 130 + 21,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    unaligned = data[3:]
    checksum = fingerprint(unaligned)
    assert checksum == fingerprint(unaligned.clone()) == fingerprint(data.to(job.device)[3:])
    for index in (0, 8 * 1021 * 128, -1):
        changed = unaligned.clone()
        changed[index] += 1
        assert fingerprint(changed) != checksum
    assert fingerprint(data[:0]) == fingerprint(data[:0].to(job.device)) != 0
