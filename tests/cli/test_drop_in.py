"""`shardwright launch --drop-in` runs scripts for stock accelerate and transformers on our engines."""

import runpy

import pytest
import torch

from harness.launched import assert_trained, reports
from harness.oracle import assert_close
from harness.programs import ROOT, SHARDWRIGHT, finish, shardwright, started
from harness.ranks import free_port

pytest.importorskip("accelerate")
ACCELERATE = ROOT / "tests/scripts/stock_accelerate.py"
TRAINER = ROOT / "tests/scripts/stock_trainer.py"


def test_an_accelerate_script_is_sharded_and_is_the_first_to_import_torch(tmp_path):
    (tmp_path / "job.yaml").write_text("distributed_type: FSDP\nnum_processes: 2\nsame_network: true")
    done = shardwright("launch", "--drop-in", "--config", tmp_path / "job.yaml", ACCELERATE, tmp_path)
    assert "no effect here: same_network." in done.stderr
    assert "had no effect" not in done.stderr
    for report in assert_trained(tmp_path):
        assert (report["class"], report["one class"], report["imported for us"]) == ("FSDPNet", True, [])


@pytest.mark.slow
def test_a_module_in_one_process_on_each_of_two_nodes(tmp_path):
    def node(number):
        shape = ("--nproc", 1, "--nnodes", 2, "--node-rank", number, "--rdzv-endpoint", endpoint)
        words = (*SHARDWRIGHT, "launch", "--drop-in", *shape, "--engine", "fsdp", "-m", ACCELERATE.stem, tmp_path)
        return started(*words, cwd=ACCELERATE.parent)

    endpoint = f"127.0.0.1:{free_port()}"
    with node(0) as first, node(1) as second:
        finish(first), finish(second)
    assert [report["class"] for report in assert_trained(tmp_path)] == ["FSDPNet"] * 2


@pytest.mark.slow
def test_a_script_may_import_ours_before_accelerates(tmp_path):
    (tmp_path / "both.py").write_text(
        "from shardwright import Accelerator\nimport accelerate\nassert accelerate.Accelerator is Accelerator"
    )
    shardwright("launch", "--drop-in", "--nproc", 1, tmp_path / "both.py")


@pytest.mark.parametrize("source", ["flag", pytest.param("config", marks=pytest.mark.slow)])
def test_without_it_an_engine_that_would_go_unused_stops_the_job(tmp_path, source):
    asked = ("--engine", "fsdp") if source == "flag" else ("--config", ROOT / "configs/fsdp.yaml")
    done = shardwright("launch", "--nproc", 1, *asked, ACCELERATE, tmp_path, check=False)
    problem, fix = done.stderr.splitlines()[-2:]
    assert done.returncode and "fsdp would not be used" in problem and "--drop-in" in fix
    assert not reports(tmp_path)


@pytest.mark.slow
def test_without_it_stock_ddp_still_runs_and_options_that_nothing_read_are_named_once(tmp_path):
    done = shardwright("launch", "--nproc", 2, "--engine", "ddp", "--accumulate", 4, ACCELERATE, tmp_path)
    assert done.stderr.count("--engine, --accumulate had no effect") == 1
    assert [report["class"] for report in reports(tmp_path)] == ["DistributedDataParallel"] * 2


@pytest.mark.slow
def test_a_trainer_script_is_sharded_and_ends_with_plain_pytorchs_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ("--drop-in", "--nproc", 2, "--device", "cpu", "--engine", "fsdp", TRAINER, tmp_path)
    assert "trained a FSDPLlamaForCausalLM on 2 ranks" in shardwright("launch", *words).stdout

    script = runpy.run_path(str(TRAINER))
    model = script["build"]()
    for rate, batch in zip((0.5, 0.25), torch.utils.data.DataLoader(script["samples"](), 8), strict=True):
        model.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), rate).step()
    assert_close(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "final").state_dict(), model.state_dict())


@pytest.mark.slow
def test_without_it_the_stock_trainer_stops_too(tmp_path):
    pytest.importorskip("transformers")
    done = shardwright("launch", "--nproc", 1, "--engine", "fsdp", TRAINER, tmp_path, check=False)
    assert done.returncode and "--drop-in" in done.stderr.splitlines()[-1] and not list(tmp_path.iterdir())
