"""Jobs that share a folder, or die in it, lose nothing of each other's."""

import importlib
import json
import os
import shutil
import signal
import socket
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from harness import on_ranks, refusal
from harness.programs import finish, started, until
from shardwright.checkpoint import datafile, tensorfile
from zoo.plain import Net

SAMPLE = Path(__file__).with_name("format-1")


def filled(value):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))
    for weight in model.parameters():
        torch.nn.init.constant_(weight, value)
    return model


def value_at(path):
    sw.load(path, model := filled(-1))
    (value,) = torch.cat(list(model.parameters())).unique().tolist()
    return value


def names(folder):
    return set(os.listdir(folder))


def save_all(folder, model, paths, keep):
    for name in paths.split():
        sw.save(folder / name, model, keep=keep)


def fork(work, *arguments):
    if (child := os.fork()) == 0:
        try:
            work(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return child


def succeeds(child):
    return os.waitpid(child, 0)[1] == 0


@contextmanager
def stopped_in(work):
    """Yields another job's process id, stopped once it has written its first data file."""

    def write_and_stop(*arguments, **settings):
        tensorfile.write_tensors = datafile.write_tensors = write
        written = write(*arguments, **settings)
        os.kill(os.getpid(), signal.SIGSTOP)
        return written

    def other_job():
        tensorfile.write_tensors = datafile.write_tensors = write_and_stop
        work()

    write = tensorfile.write_tensors
    child = fork(other_job)
    assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
    try:
        yield child
    finally:
        with suppress(ChildProcessError):
            if os.waitpid(child, os.WNOHANG)[0] == 0:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def wakes_and_succeeds(child):
    os.kill(child, signal.SIGCONT)
    return succeeds(child)


def age(folder):
    for file in folder.rglob("*"):
        os.utime(file, (time.time() - 7200,) * 2)


@on_ranks(1, ["single"], ["cpu"], same_model=[False, True])
def test_keep_spares_other_runs(job, same_model):
    for number, (theirs, ours) in enumerate(
        [
            ("seed1-step-1 seed1-step-2", "seed2-step-3 seed2-step-4 seed2-step-5"),
            ("llama-13b-step-500", "llama-7b-step-100 llama-7b-step-600"),
            ("step-100-seed1 step-100-seed2 step-100-seed3", "step-100-seed4 step-200-seed4"),
            ("lr0.001-step-5", "lr0.01-step-6 lr0.01-step-7"),
            ("ckpt-7b-step-1", "ckpt-13b-step-2"),
            ("last step-1 best-1", "best"),
        ]
    ):
        folder, model = job.folder / str(number), filled(0)
        save_all(folder, model, theirs, None)
        save_all(folder, model if same_model else filled(1), ours, 1)
        assert names(folder) == {*theirs.split(), ours.split()[-1]}


@on_ranks(1, ["single"], ["cpu"], restarts=[False, True])
def test_keep_prunes_a_runs_own_checkpoints_whatever_varies_in_their_names(job, restarts):
    for number, (theirs, ours) in enumerate(
        [
            ("best", "epoch-1-step-9 epoch-1-step-10 epoch-2-step-1 epoch-2-step-2"),
            ("step-1-loss-0.7", "step-1-loss-1.1 step-2-loss-0.9 step-3-loss-0.9 step-4-loss-0.5 step-5-loss-0.6"),
            ("best-0.95", "best-0.9 best-0.8 best-0.7"),
            ("gpt2-5", "gpt2-10 gpt2-20 gpt2-30 gpt2-40"),
        ]
    ):
        folder, model = job.folder / str(number), filled(0)
        sw.save(folder / theirs, filled(1))
        last = None
        for name in ours.split():
            if restarts and last:
                sw.load(folder / last, model := filled(0))
            sw.save(folder / name, model, keep=1)
            last = name
        assert names(folder) == {theirs, last}


@on_ranks(1, ["single"], ["cpu"])
def test_runs_that_branch_from_one_checkpoint_spare_it_and_each_other(job):
    save_all(job.folder, filled(0), "lr0.1-step-1 lr0.1-step-2 lr0.1-step-3", 1)
    branches = {rate: filled(0) for rate in ("0.2", "0.3")}
    for model in branches.values():
        sw.load(job.folder / "lr0.1-step-3", model)
    for step, rate in enumerate([*branches] * 3, 4):
        sw.save(job.folder / f"lr{rate}-step-{step}", branches[rate], keep=1)
    assert names(job.folder) == {"lr0.1-step-3", "lr0.2-step-8", "lr0.3-step-9"}


@on_ranks(1, ["single"], ["cpu"])
def test_a_restart_prunes_an_earlier_releases_steps_and_a_roll_back_waits_to_pass_them(job):
    for name in ("step-1", "step-2", "step-5"):
        shutil.copytree(SAMPLE, job.folder / name)
    (job.folder / "step-1/shardwright.json").unlink()  # as that release's killed save left it
    save_all(job.folder, model := filled(4), "step-3 step-4", 2)
    assert names(job.folder) == {"step-3", "step-4", "step-5"} and value_at(job.folder) == 4
    sw.save(job.folder / "step-6", model, keep=2)
    assert names(job.folder) == {"step-4", "step-6"}


@on_ranks(1, ["single"], ["cpu"], background=[False, True])
def test_a_save_in_progress_outlives_another_jobs_save_and_pruning(job, background):
    def save():
        if pending := sw.save(path, filled(1), background=background):
            pending.result()

    path = job.folder / "step-1"
    with stopped_in(save) as child:
        age(job.folder)  # a process that is seen to live may take as long as it likes
        sw.save(path, filled(2))
        assert value_at(path) == 2
        sw.save(job.folder / "step-2", filled(3), keep=1)
        assert wakes_and_succeeds(child)
    assert (value_at(path), value_at(job.folder / "step-2"), len(names(path))) == (1, 3, 2)


@on_ranks(1, ["single"], ["cpu"])
def test_jobs_that_race_through_one_series_leave_its_last_checkpoint(job):
    def other_job(value):
        for step in range(40):
            sw.save(job.folder / "last", filled(value))
            sw.save(job.folder / f"step-{step}", filled(value), keep=1)

    children = [fork(other_job, value) for value in range(3)]
    assert [succeeds(child) for child in children] == [True] * 3
    assert {name: len(names(job.folder / name)) for name in names(job.folder)} == {"last": 2, "step-39": 2}
    assert {value_at(job.folder / "last"), value_at(job.folder / "step-39")} <= {0, 1, 2}


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], background=[False, True])
def test_a_job_of_two_ranks_shares_a_path_with_another_job(job, background):
    model, _ = job.start(Net)
    script = "import sys, shardwright as sw\nfor _ in range(40): sw.save(sys.argv[1], extras='theirs')"
    alone = dict.fromkeys(("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    with started(*(["python", "-c", script, job.folder] if job.rank == 0 else ["true"]), env=alone) as other:
        until(lambda: (job.folder / "shardwright.json").exists())
        for _ in range(10):
            pending = sw.save(job.folder, model, extras="ours", background=background)
        if background:
            pending.result()
        finish(other)
    sw.world().barrier()
    assert sw.load(job.folder) in ("ours", "theirs") and len(names(job.folder)) == 2


@on_ranks(1, ["single"], ["cpu"])
def test_what_killed_saves_left_is_cleared_though_their_workers_live(job):
    def save_with_a_worker(path):
        write = datafile.write_tensors

        def fork_and_write(*arguments):
            fork(until, lambda: not (job.folder / "running").exists())
            return write(*arguments)

        datafile.write_tensors = fork_and_write
        sw.save(path, filled(1))

    run = job.folder / "run"
    (job.folder / "running").touch()
    try:
        for name in ("step-1", "step-2", "step-3", "step-9"):
            with stopped_in(lambda name=name: save_with_a_worker(run / name)):
                assert list((run / name).rglob("rank-*"))
                if name == "step-2":
                    (run / name / "notes.txt").touch()
        with stopped_in(lambda: save_with_a_worker(run / "step-3")):
            pass
        sw.save(run / "step-3", filled(2))
    finally:
        (job.folder / "running").unlink()
    assert names(run) == {"step-2", "step-3"} and names(run / "step-2") == {"notes.txt"}
    assert len(names(run / "step-3")) == 2 and value_at(run) == 2


@on_ranks(1, ["single"], ["cpu"])
def test_a_save_on_another_machine_is_cleared_only_after_an_hours_silence_and_is_then_refused(job):
    def save_elsewhere():
        socket.gethostname = lambda: "another node"
        with refusal("took this save for dead"):
            sw.save(job.folder, filled(1))

    with stopped_in(save_elsewhere) as child:
        sw.save(job.folder, filled(2))
        assert len(names(job.folder)) == 3
        age(job.folder)
        sw.save(job.folder, filled(3))
        assert wakes_and_succeeds(child)
    assert value_at(job.folder) == 3 and len(names(job.folder)) == 2


def exported_values(folder):
    files = {name for name in names(folder) if name.endswith(".safetensors")}
    if len(files) > 1:
        assert files == set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(names(folder) - files) == (len(files) > 1)
    tensors = [tensor for file in files for tensor in load_file(folder / file).values()]
    assert len(tensors) == 4
    return torch.cat(tensors).unique().tolist()


@on_ranks(1, ["single"], ["cpu"], killed=[False, True])
def test_an_export_leaves_a_live_ones_drafts_and_clears_a_killed_ones(job, killed):
    with stopped_in(lambda: sw.export(filled(1), job.folder)) as child:
        if not killed:
            sw.export(filled(2), job.folder)
            assert wakes_and_succeeds(child)
    if killed:
        sw.export(filled(1), job.folder)
    assert exported_values(job.folder) == [1]


@on_ranks(1, ["single"], ["cpu"], shard_bytes=[256, 512])
def test_exports_that_finish_together_do_not_mix_their_shards(job, shard_bytes):
    def export(value, limit, pause):
        def slow_replace(*arguments):
            replace(*arguments)
            (job.folder / "renaming").touch()
            time.sleep(pause)

        replace, os.replace = os.replace, slow_replace
        importlib.import_module("shardwright.checkpoint.export").SHARD_BYTES = limit
        sw.export(filled(value), job.folder / "out")

    first = fork(export, 1, 256, 0.1)
    until((job.folder / "renaming").exists)
    second = fork(export, 2, shard_bytes, 0)
    assert [succeeds(first), succeeds(second)] == [True, True]
    assert exported_values(job.folder / "out") == [2]
