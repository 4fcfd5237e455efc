"""`make test-gpu`, rehearsed with one simulated device for the GPU."""

import json
import re
import time

import pytest

from harness import gpus, run_on_ranks
from harness.gpu_order import OTHER, TOPICS
from harness.gpu_results import Results
from harness.programs import ROOT, python
from harness.ranks import require

CASES = """
import torch, torch.distributed as dist
import shardwright as sw
from harness import on_ranks
from zoo.plain import Net

@on_ranks(2, ["single", "fsdp"])
def test_plain(job):
    assert (job.device, torch.accelerator.device_count()) == (torch.device("sim", 0), 1)
    job.assert_trains_as_alone(Net)

@on_ranks(3)
def test_fp16_on_several_only(job):
    assert sw.gather(job.rank) == [0, 1, 2]

@on_ranks(2)
def test_send(job):
    sw.world()
    (dist.send if job.rank else dist.recv)(torch.ones(1, device=job.device), 1 - job.rank)

@on_ranks(1, ["single"], number=range(2))
def test_late(job, number):
    assert number == 0, "the second fails"
"""


def rehearse(tmp_path, *flags):
    """Returns the finished process, the results, and each case's outcome."""
    require("sim")
    (tmp_path / "test_cases.py").write_text(CASES)
    flags = ["-p", "harness.gpu_plugin", "--import-mode=importlib", "--rehearse-gpu", "--results=out", "-v", *flags]
    done = python("-m", "pytest", *flags, cwd=tmp_path, check=False)
    file = tmp_path / "out/test-gpu-rehearsal.json"
    assert file.exists(), done.stdout + done.stderr
    results = json.loads(file.read_text())
    return done, results, {name.partition("::")[2]: case for name, case in results["cases"].items()}


@pytest.mark.slow
def test_cases_run_in_order_at_one_rank_and_on_a_shared_device_and_runs_add_up(tmp_path):
    done, results, cases = rehearse(tmp_path, "-k", "plain or fp16")
    assert done.returncode == 0 and "ranks share a GPU over simccl" in done.stdout
    passed = re.findall(r"::(\S+) PASSED", done.stdout)
    assert [(name, cases[name]["ran"]) for name in passed] == [
        ("test_fp16_on_several_only[ddp-cuda]", "on ranks that share a device over simccl"),
        ("test_plain[fsdp-cuda]", "on ranks that share a device over simccl"),
        ("test_plain[single-cuda]", "at one rank"),
        ("test_plain[fsdp-cuda-1rank]", "at one rank"),
    ]
    assert results["machine"]["device_type"] == "sim" and "on no GPU" in results["statement"]

    done, results, cases = rehearse(tmp_path, "-k", "late or send", "--share-by=gloo")
    assert done.returncode == 1 and "ranks share a GPU over gloo" in done.stdout
    assert results["totals"] == {"passed": 5, "failed": 1, "skipped": 1, "not reached": 0}
    assert re.match("gloo cannot run (send|recv)", cases["test_send[ddp-cuda]"]["reason"])
    assert "the second fails" in cases["test_late[single-cuda-1]"]["reason"]


BREAKS_FORKS = """
import os, sys
os.register_at_fork(after_in_child=lambda: sys.modules.update(simgpu=None))
"""


@pytest.mark.slow
def test_ranks_are_spawned_if_a_library_spoils_forks_and_a_part_ends_on_time(tmp_path):
    (tmp_path / "peft.py").write_text(BREAKS_FORKS)  # the parent of the ranks imports it
    done, results, _ = rehearse(tmp_path, "-k", "late", "--budget=1")
    assert "ranks are spawned" in done.stdout and results["machine"]["device_type"] == "sim"
    assert done.returncode == 2 and "not reached in part 1: 2 of test_cases.py" in done.stdout


def sleeps(job):
    time.sleep(1000)


def test_a_case_that_is_running_when_the_time_ends_is_not_reached_and_has_not_hung(monkeypatch):
    monkeypatch.setattr(gpus.settings, "deadline", time.monotonic() + 0.2)
    with pytest.raises(pytest.skip.Exception, match="not reached"):
        run_on_ranks(sleeps, 1, "single", "cpu", None, fresh=True)


@pytest.mark.parametrize("change", [{}, {"device": "another"}, {"torch": "2.99"}])
def test_results_of_another_kind_of_machine_are_set_aside(tmp_path, change):
    machine = dict.fromkeys("device_type device device_count python torch accelerate transformers cuda nccl".split())
    earlier = Results(tmp_path / "test-gpu.json", machine)
    earlier.expect("a case", outcome="failed")
    earlier.write()
    later = Results(tmp_path / "test-gpu.json", machine | change | {"date": "later"})
    assert later.totals()["failed"] == (0 if change else 1)
    assert (tmp_path / "test-gpu.old.json").exists() == bool(change)


def test_parts_that_run_at_the_same_time_add_up(tmp_path):
    machine = dict.fromkeys("device_type device device_count python torch accelerate transformers cuda nccl".split())
    first, second = (Results(tmp_path / "test-gpu.json", machine) for _ in range(2))
    for results in (first, second):
        results.expect("one"), results.expect("two")
        results.write()
    first.expect("one", outcome="failed")
    second.expect("two", outcome="skipped")
    first.write(), second.write(), first.write()
    totals = json.loads((tmp_path / "test-gpu.json").read_text())["totals"]
    assert totals == {"passed": 0, "failed": 1, "skipped": 1, "not reached": 0}


WITHOUT_EXTRAS = """
import sys, pytest
sys.modules.update(dict.fromkeys(
    "deepspeed fairscale bitsandbytes galore_torch torchdata diffusers datasets hypothesis xdist".split()
))
sys.exit(pytest.main(["--rehearse-gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]))
"""


@pytest.mark.slow
def test_it_collects_without_the_optional_packages_and_every_topic_has_cases():
    output = python("-c", WITHOUT_EXTRAS, cwd=ROOT, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}).stdout
    parts = re.findall(r"^part \d+ of \d+: \d+ cases \((.*)\)", output, re.MULTILINE)
    assert list(dict.fromkeys(", ".join(parts).split(", "))) == [*TOPICS, OTHER]
    assert "left out: deepspeed, fairscale" in output and "[zero" not in output and "[fsdp-cuda-1rank" in output
