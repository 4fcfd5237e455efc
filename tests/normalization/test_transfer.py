"""Weights reach the device whole and once, through a bounded set of buffers, on however many threads."""

import os
import signal
import threading
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from harness import on_ranks, refusal, run_on_ranks, train_alone
from shardwright.loading import place, transfer
from shardwright.loading.files import open_weights
from shardwright.loading.transfer import MIB, Settings, Transfer, choose_settings
from zoo.plain import Net, Wide

BUFFER = 4096
THREADED = Settings(threads=3, buffer_bytes=BUFFER, read_files=True)


def assorted():
    """Around the size of a buffer, far above and below it, and in layouts that a copy of bytes would get wrong."""
    tensors = [torch.randn(size) for size in (10, 1023, 1024, 1025, 2048, 0, 70_001, (), (33, 65), *[3] * 40)]
    tensors += [torch.randn(70, 90).t(), torch.randn(5000)[1:], torch.randn(1).expand(3000), torch.randn(3000).half()]
    tensors += [torch.randn(3000, dtype=torch.complex64).conj(), torch.randn(3000)._neg_view()]
    return [*tensors, torch.randint(1 << 40, (999,)), torch.rand(5001) < 0.5]


def targets_for(sources, device, dtype=torch.bfloat16):
    dtypes = [dtype if source.is_floating_point() else source.dtype for source in sources]
    return [torch.empty(source.shape, dtype=kind, device=device) for source, kind in zip(sources, dtypes, strict=True)]


def send(targets, sources, settings=THREADED):
    with Transfer(targets[0].device, settings) as copies:
        for target, source in zip(targets, sources, strict=True):
            copies.copy(target, source)


def assert_arrived(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        assert torch.equal(target.cpu(), source.to(target.dtype)), source.shape


def assert_no_threads():
    assert [thread for thread in threading.enumerate() if thread.name == "shardwright-transfer"] == []


@contextmanager
def before_each_fill(hook):
    fill = transfer._Sender._fill

    def watched(sender, room, piece, reader):
        hook(room)
        fill(sender, room, piece, reader)

    with mock.patch.object(transfer._Sender, "_fill", watched):
        yield


def as_if_large():
    return mock.patch.object(place, "choose_settings", lambda *_: Settings(3, 1024, read_files=True))


@on_ranks(1, ["single"], dtype=[torch.float32, torch.bfloat16], threads=[0, 1, 5])
def test_every_kind_of_tensor_arrives_once_through_a_few_pinned_buffers(job, dtype, threads):
    sources, settings, buffers = assorted(), Settings(threads, BUFFER), {}
    targets = targets_for(sources, job.device, dtype)

    def note(room):
        room.zero_()  # the simulator checks operators for races, and would not see the C library's copy
        buffers[room.untyped_storage().data_ptr()] = room.untyped_storage().nbytes(), room.is_pinned()

    with before_each_fill(note), job.counting() if job.device_type == "sim" else nullcontext() as counts:
        send(targets, sources, settings)
    assert_arrived(targets, sources)
    assert_no_threads()
    assert list(buffers.values()) == [(BUFFER, True)] * settings.buffers
    assert counts is None or counts["bytes_in"] == sum(target.nbytes for target in targets)


@on_ranks(1, ["single"], size=[BUFFER // 2, BUFFER * 3])
def test_threads_fill_at_the_same_time_across_tensors_and_within_one(job, size):
    sources = list(torch.randn(BUFFER * 3).split(size))
    targets, propagating_errors = targets_for(sources, job.device), threading.Barrier(THREADED.threads, timeout=20)
    with before_each_fill(lambda _: propagating_errors.wait()):
        send(targets, sources)
    assert_arrived(targets, sources)


@on_ranks(1, ["single"])
def test_a_buffer_is_not_filled_again_while_the_device_is_behind(job):
    """The simulator sees a race at any speed. A real device needs something to keep it busy."""
    sources = [torch.randn(1 << 16) for _ in range(4)]
    targets = targets_for(sources, job.device)
    send(targets, sources)  # pinning the buffers would wait for the device
    if job.device_type == "cuda":
        torch.cuda._sleep(200_000_000)
    send(targets, sources[::-1])
    assert_arrived(targets, sources[::-1])


def plant_a_race(job, threads, left_out):
    import simgpu

    sources = [torch.randn(1 << 16)]
    targets = [target.zero_() for target in targets_for(sources, job.device)]
    plants = {
        "the buffer's event": mock.patch.object(torch, "Event", mock.Mock()),
        "the caller's stream": mock.patch.object(torch.accelerator, "current_stream", torch.Stream),
    }
    with plants[left_out], pytest.raises(RuntimeError, match="race"):
        send(targets, sources, Settings(threads, BUFFER))
    assert simgpu.take_races()
    assert_no_threads()


@pytest.mark.parametrize(
    ("threads", "left_out"), [(0, "the buffer's event"), (3, "the buffer's event"), (3, "the caller's stream")]
)
def test_the_simulator_would_see_a_race_in_this_path(threads, left_out, tmp_path):
    run_on_ranks(plant_a_race, 1, "single", "sim", tmp_path, threads=threads, left_out=left_out)


@on_ranks(2, ["ddp"], mode=[torch.inference_mode, torch.enable_grad])
def test_threads_follow_the_callers_device_stream_and_mode(job, mode):
    torch.accelerator.set_device_index(job.device.index)
    sources, stream, seen = assorted(), torch.Stream(job.device), set()
    with stream, mode(), before_each_fill(lambda _: seen.add(torch.accelerator.current_stream())):
        targets = [target.zero_() for target in targets_for(sources, job.device)]  # the copies must come after this
        send(targets, sources)
    assert seen == {stream}
    assert_arrived(targets, sources)


@on_ranks(1, ["single"], fresh=True)
def test_a_filling_thread_takes_one_core_and_leaves_torchs_setting_alone(job):
    torch.set_num_threads(3)
    sources, seen, later = [torch.randn(50_000)], set(), []
    with before_each_fill(lambda _: seen.add(torch.get_num_threads())):
        send(targets_for(sources, job.device), sources)
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert (seen, torch.get_num_threads(), later) == ({1}, 3, [3])


def test_threads_are_a_ranks_share_of_the_cores_and_small_models_get_none(monkeypatch):
    def threads(nbytes, ranks, cores, allowed, device="cuda"):
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
        settings = choose_settings(torch.device(device), nbytes, ranks)
        assert settings.buffers * settings.buffer_bytes <= min(168 * MIB, max(nbytes // 4, 8 * MIB))
        return settings.threads

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [threads(size * MIB, 1, 16, 16) for size in (1, 255, 256, 2000, 10**6)] == [0, 0, 8, 14, 14]
    assert [threads(1 << 34, 8, *node) for node in ((64, 64), (64, 8), (64, 2), (4, 4))] == [8, 8, 2, 1]
    assert threads(1 << 34, 1, 16, 16, "mps") == 0


@on_ranks(1, ["single"], stop=["error", "Ctrl-C"], fresh=True)
def test_a_transfer_that_is_stopped_midway_leaves_no_thread_and_the_model_as_it_was(job, stop):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, fills, lock = job.build(Wide), [], threading.Lock()

    def interrupt(_):
        with lock:
            fills.append(None)
            if len(fills) == 5 and stop == "error":
                raise MemoryError("the fifth piece")
            if len(fills) == 5:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    expected = pytest.raises(MemoryError, match="fifth") if stop == "error" else pytest.raises(KeyboardInterrupt)
    with as_if_large(), before_each_fill(interrupt), expected:
        job.prepare(model)
    assert_no_threads()
    assert len(fills) < sum(weight.nbytes for weight in model.parameters()) // 1024 // 2
    job.assert_untouched(model, Wide)
    with as_if_large():
        job.assert_weights(job.prepare(model), job.build(Wide), 0)


@on_ranks(2, ["single", "ddp", "fsdp", "zero3"], stored=[None, torch.float32, torch.float64])
def test_a_model_that_threads_placed_trains_as_alone(job, stored):
    model, options, fills = job.build_alone(Net), {}, []
    if stored:
        options["weights"] = job.folder / "model.safetensors"
        if job.rank == 0:
            save_file(model.to(stored).state_dict(), options["weights"], {"format": "pt"})
        with torch.device("meta"):
            model = Net()
    opt = torch.optim.SGD(model.parameters(), 0.1)
    job.prepare(nn.Linear(1, 1))  # after which every rank sees the file
    with as_if_large(), before_each_fill(fills.append):
        model, opt = job.prepare(model, opt, **options)
    assert fills
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size, lambda model: torch.optim.SGD(model.parameters(), 0.1)))


class Watched(nn.Linear):
    values, most = weakref.WeakSet(), 0

    def reset_parameters(self):
        super().reset_parameters()
        if not self.weight.is_meta:
            Watched.values.add(self.weight.untyped_storage())
            Watched.most = max(Watched.most, len(Watched.values))


@on_ranks(2, ["fsdp"])
def test_waiting_shards_do_not_keep_initialized_weights_in_host_memory(job):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(Watched(8, 8)) for _ in range(12)))
    Watched.most = 0
    with mock.patch.object(place, "choose_settings", lambda *_: Settings(threads=3)):
        job.prepare(model)
    assert 1 <= Watched.most <= 2


def resident_bytes(file):
    """How much of the file this process has faulted in."""
    with open("/proc/self/smaps") as maps:
        parts = maps.read().split(str(file))[1:]
    return sum(int(part.partition("Rss:")[2].split()[0]) * 1024 for part in parts)


@on_ranks(1, ["single"], dtype=[torch.float32, torch.bfloat16])
def test_files_are_read_without_touching_their_mapping(job, dtype):
    if not os.path.exists("/proc/self/smaps"):
        pytest.skip("needs Linux's memory accounts")
    tensors = {"large": torch.randn(2 * MIB), "odd": torch.rand(7) < 0.5, "scalar": torch.randn(())}
    save_file(tensors, file := job.folder / "a.safetensors")
    save_file(others := {"half": torch.randn(300, 1001).half(), "empty": torch.ones(0)}, job.folder / "b.safetensors")
    stored, tensors = open_weights(str(job.folder)), tensors | others
    targets, before = targets_for(tensors.values(), job.device, dtype), resident_bytes(file)
    with Transfer(job.device, Settings(3, 1 << 18, read_files=True)) as copies:
        for target, key in zip(targets, tensors, strict=True):
            copies.copy(target, stored[key].read(), stored[key].position)
    assert resident_bytes(file) - before < MIB
    assert_arrived(targets, tensors.values())


@on_ranks(1, ["single"], change=["replaced", "removed", "cut short"])
def test_a_file_that_changes_while_it_is_read_is_refused(job, change):
    state, file = job.build(Wide).state_dict(), job.folder / "model.safetensors"
    save_file(state, file)
    model, fills = job.build(Wide), []

    def disturb(_):
        fills.append(None)
        if change == "cut short" and len(fills) == 2:
            os.truncate(file, 8)
        elif change == "removed" and len(fills) == 1:
            file.unlink()
        elif change == "replaced" and len(fills) == 1:
            save_file(state, job.folder / "new", {"a header": "of another length"})
            (job.folder / "new").replace(file)

    advice = "finish first" if change == "replaced" else "Copy or download it again"
    with mock.patch.object(place, "choose_settings", lambda *_: Settings(1, 1024, read_files=True)):
        with before_each_fill(disturb), refusal(str(file), advice):
            job.prepare(model, weights=file)
        job.assert_untouched(model, Wide)
        save_file(state, file)
        job.assert_weights(job.prepare(model, weights=file), state, 0)


@on_ranks(1, ["single"])
def test_a_large_model_gets_threads_and_a_small_one_none(job):
    def filled_by(width):
        model, names = nn.Linear(1, 1), set()
        values = torch.randn(width).repeat(width, 1)
        model.weight = nn.Parameter(values)
        with before_each_fill(lambda _: names.add(threading.current_thread().name)):
            job.prepare(model)
        assert torch.equal(model.weight.detach().cpu(), values)
        return names

    assert [filled_by(width) for width in (100, 1024, 8200)] == [set(), {"MainThread"}, {"shardwright-transfer"}]
