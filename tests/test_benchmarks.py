"""The benchmarks' code runs, tiny. No time is asserted."""

import json
import sys

import pytest
import torch

from harness import on_ranks
from harness.programs import ROOT, python
from shardwright.normalization.transfer import Transfer


@pytest.mark.slow
def test_make_bench_writes_json_a_table_and_a_plot(tmp_path):
    python("-m", "benchmarks", "--tiny", "--out", tmp_path, cwd=ROOT, timeout=600)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["step"]["fsdp"].keys() == {"hand-written", "accelerate", "Fabric", "shardwright"}
    assert "| Steady step, fsdp |" in (tmp_path / "results.md").read_text() and (tmp_path / "performance.png").exists()


@on_ranks(1, ["single"])
def test_the_gpu_benchmark_places_an_eighth(job):
    sys.path.insert(0, str(ROOT))  # in front, since fairscale installs a `benchmarks` of its own
    from benchmarks import models, placement

    placement.main(["--shapes", "35M", "--rounds", "1", "--out", str(job.folder / "out.json")])
    found = json.loads((job.folder / "out.json").read_text())["placement"]["35M, fp32 → bf16"]
    assert found["bytes"] == pytest.approx(models.bytes_of(models.Llama("35M")) / 16)


@on_ranks(1, ["single"], dtype=[torch.float32, torch.bfloat16])
def test_copies_through_the_pinned_buffers_arrive_whole(job, dtype):
    sources = [torch.randn(size) for size in (10, 70_001, 1 << 16, 300_000)]
    targets = [torch.empty_like(source, dtype=dtype, device=job.device) for source in sources]
    with Transfer(job.device, slab=1 << 16) as transfer:
        for target, source in zip(targets, sources, strict=True):
            transfer.copy(target, source)
        assert [buffer.is_pinned() for buffer, _ in transfer.buffers] == [True, True]
    assert all(torch.equal(target.cpu(), source.to(dtype)) for target, source in zip(targets, sources, strict=True))
