"""A save is whole or absent, and a load changes everything or nothing, and runs no code."""

import collections
import errno
import json
import os
import random
import signal
import sys
import time
import zlib
from pathlib import Path

import numpy
import pytest
import torch

import shardwright as sw
from harness import ALL, adamw, assert_close, on_ranks, refusal, train_alone
from harness.oracle import run_alone
from harness.programs import python
from zoo import plain
from zoo.plain import Net

SAMPLE = Path(__file__).with_name("format-1")


@on_ranks(2, ALL, ["cpu"])
def test_the_stored_sample_of_format_1_opens_whole(job):
    """It was saved under ZeRO-2 on two ranks. Never write it again: add a sample for each new version."""
    model = Net()
    opt = adamw(model)
    schedule, loader = (
        torch.optim.lr_scheduler.StepLR(opt, 1, 0.5),
        torch.utils.data.DataLoader(range(12), 4 // job.size),
    )
    model, opt, schedule, loader = job.prepare(model, opt, schedule, loader)
    ema = sw.EMA(model, 0.1)
    assert sw.load(SAMPLE, model, opt, schedule, loader, ema) == {"note": ("kept", 1.5)}
    assert (opt.steps, schedule.last_epoch, opt.param_groups[0]["lr"], ema.decay) == (1, 1, 0.005, 0.5)
    assert [sw.gather(batch).tolist() for batch in loader] == [[4, 5, 6, 7], [8, 9, 10, 11]]
    alone = job.build_alone(Net)
    alone_opt = adamw(alone)
    start = {key: value.clone() for key, value in alone.state_dict().items()}
    run_alone(alone, alone_opt, 2, [0])
    with ema.applied():
        job.assert_weights(model, {key: (start[key] + value) / 2 for key, value in alone.state_dict().items()})
    alone_opt.param_groups[0]["lr"] = 0.005
    job.run(model, opt, [1])
    job.assert_weights(model, job.run_alone(alone, alone_opt, [1]))


def test_so_does_one_that_holds_the_model_as_it_was_prepared():
    """It has no `live`: the model's entry has the old head and no late buffer, and the optimizer's the new head."""

    def build(seed, prepare):
        torch.manual_seed(seed)
        model = prepare(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)))
        model[1] = torch.nn.Linear(2, 3)
        model.register_buffer("late", torch.ones(1))
        return model, prepare(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))

    resumed, alone = build(1, lambda thing: sw.prepare(thing, device="cpu")), build(0, lambda thing: thing)
    sw.load(SAMPLE.with_name("format-1-new-head"), *resumed)
    for model, opt in (resumed, alone, alone):
        model(torch.ones(2)).square().sum().backward()
        opt.step()
        opt.zero_grad()
    assert_close(resumed[0].state_dict(), alone[0].state_dict())


def damage(folder, how):
    file = folder / "shardwright.json" if "manifest" in how else max(folder.rglob("rank-*"))
    data = bytearray(file.read_bytes())
    if "flip" in how:
        first_chunk = 8 + int.from_bytes(data[:8], "little")
        data[{"flip header": 20, "flip chunk": first_chunk}.get(how, -9)] ^= 1
    file.write_bytes(data[:-40] if "truncate" in how else data)
    if how == "remove":
        file.unlink()
    return file.name


DAMAGE = ["remove", "truncate", "flip chunk", "flip index", "flip header", "flip manifest", "truncate manifest"]


@on_ranks(2, ["fsdp"], how=DAMAGE)
def test_a_damaged_checkpoint_is_refused_on_every_rank_before_anything_changes(job, how):
    model, opt = job.start(Net, adamw)
    job.run(model, opt, [0])
    sw.save(job.folder, model, opt)
    name = sw.world().control.broadcast(damage(job.folder, how) if job.rank == 0 else None)
    job.run(model, opt, [1])
    with refusal(name):
        sw.load(job.folder, model, opt)
    job.run(model, opt, [2])
    job.assert_weights(model, train_alone(Net, 2, adamw))


@on_ranks(2, ["zero3"])
def test_a_mismatched_checkpoint_names_the_parameter(job):
    sw.save(job.folder, *job.start(Net))
    for make, phrase in [(plain.Wide, "down.bias ((6,) in the checkpoint, (64,) here)"), (plain.NeverUsed, "pooler")]:
        model, _ = job.start(make)
        with refusal(phrase):
            sw.load(job.folder, model)
        job.assert_weights(model, job.build_alone(make), 0)
    with refusal("Its class was: SGD"):
        sw.load(job.folder, *job.start(Net, adamw))


@on_ranks(2, ["ddp"], ["cpu"])
def test_what_cannot_be_saved_is_refused_and_writes_nothing(job):
    model, opt = job.start(Net, accumulate=2)
    with refusal("extras['f']", "function"):
        sw.save(job.folder / "a", model, extras={"f": lambda: 1})
    with refusal("the path", "rank 1"):
        sw.save(job.folder / str(job.rank), model)
    job.run(model, opt, [0])
    with refusal("accumulation window", "opt.stepped"):
        sw.save(job.folder / "a", model, opt)
    assert not list(job.folder.iterdir())
    assert sw.load(job.folder, model, missing_ok=True) is None
    with refusal("missing_ok"):
        sw.load(job.folder, model)


class Tripwire:
    built = 0

    def __init__(self):
        Tripwire.built += 1
        self.values = torch.arange(3)


@on_ranks(1, ["single"], ["cpu"])
def test_plain_values_round_trip_and_other_classes_need_allowing(job):
    extras = {
        1: [None, True, float("inf"), 2**70, "é", b"\0", (1, {2}), 1j, range(3), Path("a"), torch.bfloat16],
        "maps": [collections.Counter("aab"), collections.OrderedDict(a=1), collections.defaultdict(list, a=[1])],
        "numbers": [numpy.float32(2), torch.tensor(3), collections.deque([1], 2)],
    }
    sw.save(job.folder, extras=extras)
    assert repr(sw.load(job.folder)) == repr(extras)
    thing = Tripwire()
    with refusal("Tripwire", "add_safe_globals"):
        sw.save(job.folder, extras=thing)
    with torch.serialization.safe_globals([Tripwire]):
        sw.save(job.folder, extras=thing)
        built = Tripwire.built
        assert sw.load(job.folder).values.tolist() == [0, 1, 2] and Tripwire.built == built
    with refusal("Tripwire", "add_safe_globals"):
        sw.load(job.folder)


def rewrite(folder, change):
    manifest = json.loads((folder / "shardwright.json").read_text())
    change(manifest)
    manifest["crc32"] = zlib.crc32(json.dumps(manifest["content"], separators=(",", ":")).encode())
    (folder / "shardwright.json").write_text(json.dumps(manifest))


@on_ranks(1, ["single"], ["cpu"])
def test_a_manifest_cannot_name_other_classes_or_folders_or_a_later_version(job):
    for key, value, phrase in [
        ("extras", {"object": ["this:Zen", {}]}, "this:Zen"),
        ("extras", {"object": ["subprocess:Popen", {}]}, "Popen"),
        ("data", "../elsewhere", "shardwright.json"),
    ]:
        sw.save(job.folder)
        rewrite(job.folder, lambda manifest, key=key, value=value: manifest["content"].update({key: value}))
        with refusal(phrase):
            sw.load(job.folder)
    assert "this" not in sys.modules
    rewrite(job.folder, lambda manifest: manifest.update(version=3))
    with refusal("version 3", "upgrade"):
        sw.load(job.folder)


@on_ranks(2, ["ddp"], ["cpu"])
def test_keep_prunes_our_own_series_and_nothing_else(job):
    model, _ = job.start(Net)
    for name in ("best", "step-9", "step-10"):
        sw.save(job.folder / name, model, extras=name)
    (job.folder / "step-9/notes.txt").touch()
    (job.folder / "step-1").mkdir(exist_ok=True)
    for name in ("step-11", "step-12", "step-12"):
        sw.save(job.folder / name, model, extras=name, keep=2)
    left = {path.name: len(list(path.iterdir())) for path in job.folder.iterdir()}
    assert left == {"best": 2, "step-1": 0, "step-9": 1, "step-11": 2, "step-12": 2}
    assert sw.load(job.folder, model) == "step-12"


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True, background=[False, True])
def test_a_full_disk_on_one_rank_leaves_the_last_checkpoint(job, background):
    import resource

    model, _ = job.start(plain.Wide)
    sw.save(job.folder, model, extras="first")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000 if job.rank == 1 else -1, -1))
    with refusal("rank 1", os.strerror(errno.EFBIG)):
        sw.save(job.folder, model, extras="second", background=background)
        sw.load(job.folder, model)
    sw.world().barrier()
    assert sw.load(job.folder, model) == "first"
    assert len(list(job.folder.iterdir())) == 2


@on_ranks(1, ["single"], ["cpu"], seed=range(3))
def test_after_a_kill_at_any_moment_the_last_finished_checkpoint_loads(job, seed):
    model, moments = torch.nn.Linear(300, 300), random.Random(seed)
    torch.nn.init.zeros_(model.weight)
    sw.save(job.folder / "step-0", model, extras=0)
    for _ in range(8):
        if (child := os.fork()) == 0:
            try:
                for step in range(1, 10**6):
                    torch.nn.init.constant_(model.weight, step)
                    sw.save(job.folder / f"step-{step // 2}", model, extras=step, keep=1)
            finally:
                os._exit(1)
        time.sleep(moments.uniform(0.01, 0.08))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        step = sw.load(job.folder, model)
        assert_close({"weight": model.weight}, {"weight": torch.full((300, 300), float(step))}, 0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fails", [False, True])
def test_a_background_save_finishes_or_fails_aloud_at_exit(tmp_path, fails):
    script = f"""
import resource, signal, sys, torch, shardwright as sw
model = torch.nn.Linear(2000, 2000)
torch.nn.init.ones_(model.weight)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({10**6 if fails else -1}, -1))
sw.save(sys.argv[1], model, background=True)
torch.nn.init.zeros_(model.weight)
"""
    done = python("-c", script, tmp_path / "run", check=not fails)
    if fails:
        assert done.returncode == 1 and "could not write" in done.stderr
    else:
        model = torch.nn.Linear(2000, 2000)
        sw.load(tmp_path, model)
        assert model.weight.eq(1).all()
