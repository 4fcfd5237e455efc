"""A file system that cannot rename, as a mounted object store cannot."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import shardwright as sw
from harness import adamw, assert_close, on_ranks, refusal, train_alone
from zoo.plain import Net


def mount(patch, bucket, code=errno.ENOSYS, deletes=True, only_across_folders=False):
    """Makes renames under `bucket` fail. Without `deletes`, removals do too, so whatever was written stays."""

    def failing(function):
        def call(path, *others, **settings):
            spared = only_across_folders and Path(path).parent == Path(others[0]).parent
            if Path(path).is_relative_to(bucket) and not spared:
                raise OSError(code, os.strerror(code), str(path))
            return function(path, *others, **settings)

        return call

    for name in ("rename", "replace") if deletes else ("rename", "replace", "unlink", "rmdir"):
        patch.setattr(os, name, failing(getattr(os, name)))


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@on_ranks(2, ["fsdp"], ["cpu"], code=[errno.ENOSYS, errno.EPERM], background=[False, True])
def test_save_says_so_before_it_writes_and_its_advice_works(job, code, background):
    bucket, disk = job.folder / "bucket", job.folder / "disk"
    model, opt = job.start(Net, adamw)
    job.run(model, opt, [0])
    with pytest.MonkeyPatch.context() as patch:
        mount(patch, bucket, code, deletes=False)
        with refusal("cannot rename", "S3", "copy that folder here"):
            sw.save(bucket / "step-1", model, opt, background=background)
        assert bytes_in(bucket) == 0
        sw.save(disk / "step-1", model, opt)
        with sw.world().main_first():
            if job.rank == 0:
                shutil.copytree(disk, bucket, dirs_exist_ok=True)
        model, opt = job.start(Net, adamw)
        sw.load(bucket, model, opt)
    job.run(model, opt, [1, 2])
    job.assert_weights(model, train_alone(Net, job.size, adamw))


@on_ranks(2, ["fsdp"], ["cpu"], only_across_folders=[False, True])
def test_the_checkpoint_that_was_there_stays_and_nothing_is_added(job, only_across_folders):
    model, opt = job.start(Net)
    sw.save(job.folder / "step-1", model, opt)
    before = sorted(job.folder.rglob("*"))
    job.run(model, opt)
    with pytest.MonkeyPatch.context() as patch:
        mount(patch, job.folder, errno.EXDEV, only_across_folders=only_across_folders)
        for name in ("step-1", "step-2"):
            with refusal("cannot rename"):
                sw.save(job.folder / name, model, opt, keep=1)
    sw.load(job.folder, model, opt)
    assert sorted(job.folder.rglob("*")) == before
    job.assert_weights(model, job.build_alone(Net), 0)


@on_ranks(2, ["fsdp"], ["cpu"], name=["tuned", "tuned.safetensors"])
def test_export_says_so_before_it_writes(job, name):
    bucket, (model, _) = job.folder / "bucket", job.start(Net)
    with pytest.MonkeyPatch.context() as patch:
        mount(patch, bucket, deletes=False)
        with refusal("cannot rename", "Export to a local disk"):
            sw.export(model, bucket / name)
        assert bytes_in(bucket) == 0
        sw.export(model, job.folder / "disk" / name)
    (file,) = (job.folder / "disk").rglob("*.safetensors")
    assert_close(load_file(file), job.build_alone(Net).state_dict(), 0)
