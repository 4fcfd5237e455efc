"""The benchmarks' code runs, tiny. No time is asserted."""

import json
import re
import sys

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from harness import on_ranks
from harness.programs import ROOT, python


@pytest.mark.slow
@pytest.mark.long
def test_make_bench_writes_json_a_table_and_a_plot(tmp_path):
    python("-m", "benchmarks", "--tiny", "--out", tmp_path, cwd=ROOT, timeout=900)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["step"]["fsdp"].keys() == {"hand-written", "accelerate", "Fabric", "shardwright"}
    assert results["trainers"]["fsdp"]["step"].keys() == {"stock", "shardwright"}
    assert {"single", "ddp", "fsdp"} <= results["scaling"]["engines"].keys()
    assert "| Steady step, fsdp |" in (tmp_path / "results.md").read_text() and (tmp_path / "performance.png").exists()


@pytest.mark.slow
def test_only_measures_one_group_again_and_keeps_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import __main__ as bench

    file = tmp_path / "results.json"
    ranks = min(torch.accelerator.device_count() or 2, 8)
    earlier = {"machine": bench.report.machine(), "ranks": ranks, "tiny": True, "explain": "old", "host": "kept"}
    file.write_text(json.dumps(earlier))
    with pytest.raises(SystemExit, match="another 'tiny'"):
        bench.measure_into(file, ["explain"], tiny=False)
    bench.measure_into(file, ["explain"], tiny=True)
    results = json.loads(file.read_text())
    assert results["host"] == "kept" and "deeper" in results["explain"]
    assert re.search(r"explain 1 on 1: \d+ s", capsys.readouterr().err)


@on_ranks(2, ["single", "ddp", "fsdp", "zero2", "zero3", "fairscale2"], ["cpu"], fresh=True)
def test_each_contender_gets_its_engine_every_time_and_another_is_caught(job):
    sys.path.insert(0, str(ROOT))
    from benchmarks.contenders import contenders
    from benchmarks.engines import require_engine
    from benchmarks.models import Llama, seeded

    job.prepare(torch.nn.Linear(1, 1))  # chooses the device
    engine = job.engine.replace("fairscale2", "fairscale")
    wrong = "ddp" if engine in ("single", "fsdp") else "zero1"
    assert ("accelerate" in contenders(engine)) == (engine != "fairscale")
    for name, setup in [*contenders(engine).items()] * 2:
        step = setup(model := seeded(Llama, "tiny"), engine)
        require_engine(name, step, engine)
        with pytest.raises(AssertionError, match=f"{name} was asked for {wrong} and got {engine},"):
            require_engine(name, step, wrong)
        if engine == "fsdp" and name != "shardwright":
            assert isinstance(model.embedding, FSDPModule) and isinstance(model.head, FSDPModule), name
