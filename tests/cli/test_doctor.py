import importlib.util
import json
import os

import pytest
import torch

from harness.programs import shardwright


def test_it_runs_a_step_on_every_engine():
    ranks = min(torch.accelerator.device_count(), 2) or 2  # a device each, or two on the CPU
    report = json.loads(shardwright("doctor", "--nproc", ranks, "--json").stdout)
    assert report["ok"] and report["versions"]["torch"] and report["device"]["devices"][0]["memory"]
    installed = [name for name in ("deepspeed", "fairscale") if importlib.util.find_spec(name)]
    assert report["test"] == dict.fromkeys(["all-reduce", "ddp", "fsdp", *installed], "")


def test_it_names_a_broken_plugin_a_cpu_only_torch_and_half_set_variables(broken_habana, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    done = shardwright(
        "doctor", env={**broken_habana, "RANK": 0, "PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=False
    )
    assert done.returncode == 1
    for phrase in ("libhl_logger.so", "pip uninstall habana-torch-plugin", "not WORLD_SIZE", "cannot start"):
        assert phrase in done.stdout
    built_for_cpu_alone = torch.accelerator.current_accelerator(check_available=False) is None
    assert ("CPU-only" in done.stdout) == built_for_cpu_alone


@pytest.mark.slow
def test_it_names_a_newer_library_and_what_has_changed_in_it(tmp_path):
    (tmp_path / "torch-9.0.dist-info").mkdir()
    (tmp_path / "torch-9.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 9.0\n")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'compatibility' in sys.orig_argv:\n    import torch\n"
        "    del torch.distributed.ProcessGroup._device_types\n"
    )
    done = shardwright("doctor", "--json", env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"})
    headline, failure, fix = json.loads(done.stdout)["warnings"][-1].splitlines()
    assert "torch 9.0 is newer" in headline and "has _device_types" in failure and "pip install 'torch<=" in fix


def test_it_survives_a_torch_that_does_not_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so is missing')")
    done = shardwright("doctor", env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}, check=False)
    assert done.returncode == 1 and "libcudart.so is missing" in done.stdout and not done.stderr
