"""Each planted race is caught and names both operators, and each way to order the two removes it."""

import threading

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from harness import run_on_ranks


def wait_stream(side):
    torch.accelerator.current_stream().wait_stream(side)


def wait_event(side):
    side.record_event().wait()


def synchronize_stream(side):
    side.synchronize()


def synchronize_event(side):
    side.record_event().synchronize()


def synchronize_device(side):
    torch.accelerator.synchronize()


def poll(side):
    event = side.record_event()
    while not event.query():
        pass


def read_a_result(side):
    with side:
        torch.ones(1, device=side.device).item()


def through_a_third_stream(side):
    third = torch.Stream()
    third.wait_stream(side)
    wait_stream(third)


def nothing(side):
    pass


def wait_the_wrong_way(side):
    side.wait_stream(torch.accelerator.current_stream())


def ask_once(side):
    side.record_event().query()


def wait_for_another_stream(side):
    torch.Stream().synchronize()


ON_THE_HOST = [synchronize_stream, synchronize_event, synchronize_device, poll, read_a_result]
ON_THE_DEVICE = [wait_stream, wait_event, through_a_third_stream]
USELESS = [nothing, wait_the_wrong_way, ask_once, wait_for_another_stream]


def read_after_write(data, pinned, side):
    with side:
        data.mul_(2)
    yield "aten::sum", "aten::mul"
    data.sum()


def write_after_read(data, pinned, side):
    with side:
        data.sum()
    yield "aten::fill_", "aten::sum"
    data.fill_(1)


def write_after_write_to_a_part(data, pinned, side):
    with side:
        data[:5].zero_()
    yield "aten::fill_", "aten::zero_"
    data[4:].fill_(1)


def read_after_upload(data, pinned, side):
    with side:
        data.copy_(pinned, non_blocking=True)
    yield "aten::sum", "aten::copy_"
    data.sum()


def reuse_after_free(data, pinned, side):
    temporary = data.clone()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        temporary.sum()
    del temporary
    yield "aten::fill_", "freed", "aten::sum"
    torch.ones(8, device=data.device)


def fill_memory_that_another_stream_freed(data, pinned, side):
    with side:
        data.clone()
        fresh = torch.empty_like(data)
    yield "aten::fill_", "freed", "aten::copy_"
    fresh.fill_(1)


def host_writes_during_upload(data, pinned, side):
    with side:
        data.copy_(pinned, non_blocking=True)
    yield "aten::zero_ on the host", "pinned", "aten::copy_"
    pinned[2:4].zero_()


def host_refills_during_upload(data, pinned, side):
    with side:
        data.copy_(pinned, non_blocking=True)
    yield "aten::copy_ on the host", "aten::copy_ on stream"
    pinned.copy_(torch.ones(8))


def host_reads_during_download(data, pinned, side):
    with side:
        pinned.copy_(data, non_blocking=True)
    yield "aten::sum on the host", "aten::copy_"
    pinned.sum()


def host_lists_during_download(data, pinned, side):
    with side:
        fetched = data.to("cpu", non_blocking=True)
    yield "tolist on the host", "aten::copy_"
    fetched.tolist()


def another_thread_writes_during_upload(data, pinned, side):
    with side:
        data.copy_(pinned, non_blocking=True)
    yield "aten::zero_ on the host", "aten::copy_"
    errors = []

    def write():
        try:
            pinned.zero_()
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=write)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


DEVICE_RACES = [
    *(read_after_write, write_after_read, write_after_write_to_a_part, read_after_upload),
    *(reuse_after_free, fill_memory_that_another_stream_freed),
]
HOST_RACES = [
    *(host_writes_during_upload, host_refills_during_upload, host_reads_during_download),
    *(host_lists_during_download, another_thread_writes_during_upload),
]


def settled(job):
    torch.accelerator.set_device_index(job.device.index)
    torch.accelerator.synchronize()
    tensors = torch.ones(8, device=job.device), torch.ones(8).pin_memory()
    torch.accelerator.synchronize()
    return tensors


def assert_race(action, *phrases):
    import simgpu

    with pytest.raises(RuntimeError, match="race") as caught:
        action()
    assert all(phrase in str(caught.value) for phrase in phrases), caught.value
    assert len(simgpu.take_races()) == 1


def try_every_order(job, plant):
    enough = ON_THE_HOST if plant in HOST_RACES else ON_THE_HOST + ON_THE_DEVICE
    for order in ON_THE_HOST + ON_THE_DEVICE + USELESS:
        side = torch.Stream()
        halves = plant(*settled(job), side)
        phrases = next(halves)
        order(side)
        if order in enough:
            assert next(halves, "done") == "done"
        else:
            assert_race(halves.__next__, *phrases)


@pytest.mark.parametrize("plant", DEVICE_RACES + HOST_RACES)
def test_a_planted_race_is_caught_unless_something_orders_it(plant, tmp_path):
    run_on_ranks(try_every_order, 1, "single", "sim", tmp_path, plant=plant)


def do_what_is_safe(job):
    import simgpu

    (data, pinned), side = settled(job), torch.Stream()
    with side:
        data[:4].mul_(2)
        data[4:].sum()
    assert data[4:].sum().item() == 4  # other bytes than were written, and two reads

    data, pinned = settled(job)
    with side:
        data.sum()
    data.record_stream(side)
    del data
    torch.ones(8, device=job.device)

    data, pinned = settled(job)
    data.copy_(pinned, non_blocking=True)
    assert pinned.sum() == 8
    del pinned  # the allocator holds it back
    torch.ones(8).pin_memory().zero_()

    pageable = torch.full((8,), 3.0)
    data.copy_(pageable, non_blocking=True)
    pageable.zero_()
    assert pageable.copy_(data, non_blocking=True).sum() == 24
    assert not simgpu.take_races()


def test_what_is_safe_on_cuda_is_no_race(tmp_path):
    run_on_ranks(do_what_is_safe, 1, "single", "sim", tmp_path)


def race_with_collectives(job):
    sw.world(device="sim")
    data, _ = settled(job)
    work = dist.all_reduce(data, async_op=True)
    assert_race(data.sum, "aten::sum", "all_reduce")
    work.wait()
    assert data.sum().item() == 16

    gathered = torch.empty(16, device=job.device)
    work = dist.all_gather([*gathered.chunk(2)], data, async_op=True)
    assert data.sum().item() == 16
    assert_race(data.zero_, "aten::zero_", "all_gather")
    assert work.get_future().then(lambda _: gathered.sum()).wait().item() == 32

    side = torch.Stream()
    with side:
        dist.all_reduce(data)  # on the stream that is current
        data.mul_(2)
    assert_race(lambda: dist.all_reduce(data, async_op=True), "all_reduce", "aten::mul")
    side.synchronize()


def test_collectives_run_on_a_stream_of_their_own(tmp_path):
    run_on_ranks(race_with_collectives, 2, "ddp", "sim", tmp_path)
