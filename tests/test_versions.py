"""What `prepare` does on a torch or an accelerate that is newer than any tested."""

import contextlib
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from harness import on_ranks, train_alone
from shardwright import versions
from shardwright._compat import process_groups
from zoo.plain import Net

TORCH, ACCELERATE = versions.NEWEST_TESTED["torch"], versions.NEWEST_TESTED["accelerate"]


@contextlib.contextmanager
def upgraded(library, version):
    """Yields a patcher and a function that returns the warnings so far, as in a new process."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(versions, "_reported", set())
        patch.setattr(library, "__version__", type(library.__version__)(version))
        yield patch, lambda: [str(each.message) for each in caught if "newest tested" in str(each.message)]


def test_only_the_release_number_counts(monkeypatch):
    monkeypatch.setitem(versions.NEWEST_TESTED, "torch", "2.14.1")
    tested = ["2.9.1", "2.14", "2.14.1", "2.14.1+cu130", "2.14.1.post1", "2.14.1rc2", "2.14.0a0+git1a2b3c.nv26.10"]
    newer = ["2.14.2", "2.15.0.dev20261201+cpu", "2.15.0a0+git1a2b3c", "2.100.0", "3.0", "our build"]
    assert [version for version in (*tested, *newer) if versions.untested({"torch": version})] == newer


@on_ranks(2, devices=["cpu"])
def test_the_main_rank_warns_once_and_training_goes_on(job):
    with upgraded(torch, "9.0.0+cpu") as (_, said):
        job.start(Net)
        model, opt = job.start(Net)
    assert len(said()) == (1 if job.rank == 0 else 0)
    for message in said():
        assert f"torch 9.0.0+cpu is newer than the newest tested, {TORCH}" in message and "passed" in message
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size))


def test_a_changed_attribute_is_named_before_the_model_changes():
    model = Net()
    with upgraded(torch, "9.0.0") as (patch, _):
        patch.delattr(dist.ProcessGroup, "_device_types")
        warnings.filterwarnings("error", "shardwright: torch")
        with pytest.raises(UserWarning, match=rf"(?s)wrong results.*has _device_types.*pip install 'torch<={TORCH}'"):
            sw.prepare(model, device="cpu", precision="bf16-true")
    assert {param.dtype for param in model.parameters()} == {torch.float32}


def test_a_tested_version_runs_no_check():
    with upgraded(torch, f"{TORCH}+cu130") as (patch, said):
        patch.setattr(process_groups, "check", pytest.fail)
        sw.prepare(Net(), device="cpu")
    assert said() == []


def test_a_module_that_is_imported_later_is_checked_then():
    with upgraded(torch, "9.0.0") as (patch, said):
        patch.delattr(dist.ProcessGroup, "_device_types")
        with pytest.MonkeyPatch.context() as earlier, torch.inference_mode():
            earlier.delitem(sys.modules, process_groups.__name__)
            versions.warn_if_untested(is_main=True)
        versions.warn_if_untested(is_main=True)
        versions.warn_if_untested(is_main=True)
    assert ["_device_types" in message for message in said()] == [False, True]


@on_ranks(1, ["single"], ["cpu"], fresh=True)
def test_the_accelerator_names_a_change_in_accelerate(job):
    import accelerate.optimizer

    with upgraded(accelerate, "9.0.0.dev0") as (patch, said):
        patch.setattr(accelerate.optimizer.AcceleratedOptimizer, "step_was_skipped", property(lambda _: False))
        accelerator = sw.Accelerator(cpu=True)
        (message,) = said()
        accelerator.prepare(Net())
    assert said() == [message] and "_is_overflow" in message and f"'accelerate<={ACCELERATE}'" in message
    assert (accelerator.num_processes, accelerator.mixed_precision) == (1, "no")


@on_ranks(1, ["single"], ["cpu"], fresh=True)
def test_the_checks_import_no_accelerate(job):
    for name in [name for name in sys.modules if "accelerate" in name]:
        del sys.modules[name]
    with upgraded(torch, "9.0.0") as (_, said):
        job.start(Net)
    assert len(said()) == 1 and "accelerate" not in sys.modules
