"""`make bench-gpu` rehearsed at a tiny size, and the way its figures reach the manual. No time is asserted."""

import gc
import json
import sys

import pytest
import torch

from harness import on_ranks
from harness.programs import ROOT, python
from harness.ranks import require

sys.path.insert(0, str(ROOT))  # in front, since fairscale installs a `benchmarks` of its own

from benchmarks.gpu import placement, publish, results, step
from benchmarks.gpu.weights import Weights
from benchmarks.machine import describe

PAGE = ROOT / "docs/performance.md"
INVENTED = {"device_type": "cuda", "device": "Invented GPU", "device_count": 1, "device_memory": 2**30, "cuda": "13.0"}


def bench(folder, *flags, **settings):
    require("sim")
    return python("-m", "benchmarks.gpu", "--simulated", "--out", folder, *flags, cwd=ROOT, **settings)


def read(folder):
    return json.loads((folder / results.FILE).read_text())


def published(folder):
    page = folder / "page.md"
    page.write_text(PAGE.read_text())
    publish.main(["--results", str(folder), "--page", str(page)])
    before, section, after = page.read_text().split(publish.MARK)
    assert [before, after] == PAGE.read_text().split(publish.MARK)[::2]
    return section


def invent(folder, machine=INVENTED, tiny=False):
    samples = {"hand-written": [0.1, 0.2, 0.4], "shardwright": [0.11, 0.2044, 0.4]}
    row = {"shape": "1B", "engine": "ddp", "precision": "bf16", "ranks": 1}
    parts = {"step-ddp": {"state": "done", "rows": [row | results.judged(samples, "hand-written", 1.02)]}}
    (folder / results.FILE).write_text(json.dumps({"machine": describe() | machine, "tiny": tiny, "parts": parts}))


def invent_tests(folder, machine=INVENTED):
    (folder / publish.TESTS_FILE).write_text(json.dumps({"machine": describe() | machine, "statement": "3 passed."}))


def test_the_manual_says_what_the_results_files_say():
    section = PAGE.read_text().split(publish.MARK)[1]
    assert section == publish.section(ROOT / "results"), "run python -m benchmarks.gpu.publish"


def test_each_results_file_adds_its_part_and_without_them_there_is_no_figure(tmp_path):
    assert published(tmp_path) == "**CUDA has been exercised only by simulation, and there is no GPU figure.**\n"
    invent(tmp_path)
    section = published(tmp_path)
    assert "| 1B, bf16, ddp on 1 | 200 ms | 1.022× (1.011–1.061) | ≤ 1.02, **not met** |" in section
    assert "1 × Invented GPU (1 GiB)" in section and "CUDA 13.0" in section and "no GPU figure" not in section
    assert "did not finish: placement, step-single, step-fsdp," in section and "only by simulation" in section
    invent_tests(tmp_path)
    assert "3 passed." in published(tmp_path) and "simulation" not in published(tmp_path)
    (tmp_path / results.FILE).unlink()
    assert "3 passed." in published(tmp_path) and "no GPU figure" in published(tmp_path)


@pytest.mark.parametrize("write", [invent, invent_tests])
@pytest.mark.parametrize("kind", ["cpu", "sim"])
def test_a_run_without_a_gpu_cannot_be_published(tmp_path, write, kind):
    write(tmp_path, INVENTED | {"device_type": kind})
    with pytest.raises(SystemExit, match="not a CUDA GPU"):
        published(tmp_path)
    assert (tmp_path / "page.md").read_text() == PAGE.read_text()


def test_nor_can_a_tiny_run_on_a_gpu(tmp_path):
    invent(tmp_path, tiny=True)
    with pytest.raises(SystemExit, match="tiny run"):
        published(tmp_path)


@on_ranks(1, ["single"], fresh=True)
def test_every_contender_places_the_weights_and_leaves_nothing_on_the_device(job):
    held = torch.accelerator.memory_allocated()
    rows = [*placement.from_memory(["tiny"], True), *placement.from_files(["tiny"], True)]
    size = 2 * sum(Weights("tiny", torch.bfloat16).sizes.values())
    assert [row["bytes"] / size for row in rows] == [1, 1 / 8, 1, 1 / 8, 1, 1 / 8, 2]
    for row in rows:
        assert ("accelerate" in row["figures"]) == (row["ranks"] == 1) and not row["failed"]
    gc.collect()
    assert torch.accelerator.memory_allocated() == held  # or the 8B shape would run out of memory


@on_ranks(1, ["single"])
def test_a_contender_that_skips_or_misplaces_one_piece_is_caught(job):
    case = placement.Case(Weights("11M", torch.float32), torch.bfloat16)
    assert case.sample("ours", case.staging) > 0

    def one_row_late():
        placed = case.plain()()
        placed["head.weight"][-1] = placed["head.weight"][-2].clone()
        return placed

    def unwritten():
        return {name: torch.empty(n, dtype=case.dtype, device=job.device) for name, n in case.weights.sizes.items()}

    for work in (one_row_late, unwritten, lambda: case.weights.tensors):
        with pytest.raises(AssertionError, match=r"cheat placed \S+ wrongly"):
            case.sample("cheat", lambda work=work: work)


def test_a_step_that_trains_otherwise_is_caught():
    step.require_same_training({"hand-written": [10, 9, 8], "shardwright": [10.01, 9.02, 7.9]})
    for losses in ([10, 10, 10], [10, 9.5, 9], [10, 9, float("nan")]):
        with pytest.raises(AssertionError, match="do not train alike"):
            step.require_same_training({"hand-written": [10, 9, 8], "shardwright": losses})


@pytest.mark.slow
@on_ranks(2, ["single", "ddp", "fsdp"], fresh=True)
def test_the_steps_run_and_free_their_models(job):
    rows = list(step.steps(job.engine, ["tiny-gqa"], True))
    assert [(row["precision"], row["ranks"]) for row in rows] == [("bf16-true", job.size), ("bf16", job.size)]
    gc.collect()
    assert not any(type(thing).__name__.endswith("Llama") for thing in gc.get_objects())


@pytest.mark.slow
def test_a_rehearsal_of_every_part_writes_the_file_and_cannot_be_published(tmp_path):
    printed = bench(tmp_path).stdout
    found = read(tmp_path)
    assert results.unfinished(found) == [] and all(part["rows"] for part in found["parts"].values())
    assert str(tmp_path) not in json.dumps(found) and str(ROOT) not in json.dumps(found)
    with pytest.raises(SystemExit, match="not a CUDA GPU"):
        published(tmp_path)
    (tmp_path / results.FILE).write_text(json.dumps(found | {"machine": found["machine"] | INVENTED, "tiny": False}))
    assert results.tables(found) in printed and results.tables(found) in published(tmp_path)


@pytest.mark.slow
def test_a_run_that_is_out_of_time_names_the_parts_that_complete_it(tmp_path):
    stopped = bench(tmp_path, "--only", "files", "sweep", "--minutes", 0.001, check=False)
    assert stopped.returncode == 1 and "--only files sweep" in stopped.stderr
    invented = read(tmp_path) | {"parts": {"placement": {"state": "done", "rows": []}}}
    (tmp_path / results.FILE).write_text(json.dumps(invented))
    bench(tmp_path, "--only", "sweep")
    assert {name: part["state"] for name, part in read(tmp_path)["parts"].items()} == dict.fromkeys(
        ("placement", "sweep"), "done"
    )
    (tmp_path / results.FILE).write_text(json.dumps(invented | {"machine": invented["machine"] | {"torch": "1.0"}}))
    assert "another 'torch'" in bench(tmp_path, "--only", "sweep", check=False).stderr
