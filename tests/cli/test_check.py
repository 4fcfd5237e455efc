"""`shardwright check` passes a right script, and catches real mistakes."""

import os

import pytest

from harness import gpus
from harness.programs import is_running, shardwright
from harness.ranks import require

SCRIPT = """
import sys, torch, shardwright as sw
from torch.utils.data import DataLoader
from zoo.plain import Net, samples

model = Net()
model.stem = torch.nn.Sequential(model.stem, torch.nn.Dropout(0.5))
opt = torch.optim.AdamW(model.parameters(), 0.01)
loader = DataLoader(samples(11), 2, shuffle=True)
model, opt, loader = sw.prepare(model, opt, loader, engine="ddp")
schedule = sw.prepare(torch.optim.lr_scheduler.LinearLR(opt, total_iters=len(loader)))
for batch in loader:
    model(**batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
    opt.step()
    schedule.step()
    opt.zero_grad()
    sw.save(sys.argv[1], model)
"""


def run_check(tmp_path, engines, *edits, env=None):
    text = SCRIPT
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "train.py").write_text(text)
    words = [tmp_path / "train.py", "--engines", *engines.split(), tmp_path / "saved"]
    done = shardwright("check", *words, env=env, check=False)
    assert not (tmp_path / "saved").exists()
    return done


def check(tmp_path, engines, *edits, env=None):
    done = run_check(tmp_path, engines, *edits, env=env or {"SHARDWRIGHT_DEVICE": "cpu"})
    return done.returncode, done.stdout.splitlines()[1:]


@pytest.mark.slow
def test_torchs_clipping_is_equal_under_fsdp_and_refused_under_zero(tmp_path):
    status, (fsdp, zero) = check(tmp_path, "fsdp deepspeed:3")
    assert status == 1 and fsdp.split() == ["fsdp", "equal"]
    assert "refused" in zero and "sw.clip_grad_norm_" in zero


def test_a_loader_that_was_never_prepared(tmp_path):
    status, (row, note) = check(
        tmp_path, "ddp", ("model, opt, loader = sw.prepare(model, opt, loader,", "model, opt = sw.prepare(model, opt,")
    )
    assert status == 1 and "differs" in row and "at step 1, model." in row and "not prepared" in note


@pytest.mark.slow
def test_noise_makes_it_inconclusive(tmp_path):
    status, (row, note) = check(tmp_path, "ddp", ("model(**batch)", "model(batch['x'] + torch.randn(6), batch['y'])"))
    assert status == 1 and "inconclusive" in row and "random" in note


@pytest.mark.slow
def test_an_accelerate_script(tmp_path):
    pytest.importorskip("accelerate")
    edits = [("model = Net()", "accelerator = sw.Accelerator()\nmodel = Net()"), ("sw.prepare", "accelerator.prepare")]
    assert check(tmp_path, "fsdp", *edits, (', engine="ddp"', ""), ("samples(11)", "samples(12)"))[0] == 0


def importing(module):
    return "import sys,", f"import {module}, sys,"


ONE_DEVICE = {"SIMGPU_DEVICES": 1, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
PLACES_BY_HAND = ("model = Net()", "torch.accelerator.set_device_index(int(os.getenv('LOCAL_RANK', 0)))\nmodel = Net()")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["sim", "cuda"])
def test_two_ranks_share_the_only_device_and_it_says_how(tmp_path, device):
    require(device, 2)
    module, kind = ("simgpu", "sim") if device == "sim" else (gpus.devices().module, gpus.devices().type)
    status, (how, *rows) = check(tmp_path, "ddp fsdp", importing(f"os, {module}"), PLACES_BY_HAND, env=ONE_DEVICE)
    assert f"share 1 × {kind} over {'simccl' if kind == 'sim' else ''}" in how
    assert (status, [row.split() for row in rows]) == (0, [["ddp", "equal"], ["fsdp", "equal"]])


def on_start(tmp_path, code):
    """Variables under which every Python process first runs this code."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(code)
    return {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{os.environ['PYTHONPATH']}"}


IGNORES_HOST_IDS = """
import os
put = os.putenv
os.putenv = lambda name, value: None if name == b"NCCL_HOSTID" else put(name, value)
"""


@pytest.mark.slow
def test_where_ranks_cannot_share_a_device_it_says_why_and_the_cpu_serves(tmp_path):
    require("sim")
    env = ONE_DEVICE | on_start(tmp_path, IGNORES_HOST_IDS)
    done = run_check(tmp_path, "ddp", importing("simgpu"), env=env)
    assert done.returncode == 2
    for phrase in ("cannot share one", "simccl failed", "Duplicate GPU", "gloo failed", "SHARDWRIGHT_DEVICE=cpu"):
        assert phrase in done.stderr
    status, (row,) = check(tmp_path, "ddp", importing("simgpu"), env=env | {"SHARDWRIGHT_DEVICE": "cpu"})
    assert (status, row.split()) == (0, ["ddp", "equal"])


AS_ON_MACOS = """
import ctypes, os
del os.sched_getaffinity, os.waitid
find = ctypes.CDLL.__getattr__
ctypes.CDLL.__getattr__ = lambda library, name: find(library, "absent" if name == "prctl" else name)
"""
HANGS_ON_RANKS = """
import os, pathlib, time
if "RANK" in os.environ:
    pathlib.Path(__file__).with_name(f"pid-{os.getpid()}").touch()
    time.sleep(100)
model = Net()
"""


@pytest.mark.slow
def test_a_timeout_leaves_no_rank_behind_without_linuxs_calls(tmp_path):
    env = on_start(tmp_path, AS_ON_MACOS) | {"SHARDWRIGHT_DEVICE": "cpu"}
    status, (row,) = check(tmp_path, "ddp --timeout 25", ("model = Net()", HANGS_ON_RANKS), env=env)
    assert status == 1 and "did not finish in 25 s" in row
    assert [is_running(file.name.removeprefix("pid-")) for file in tmp_path.glob("pid-*")] == [False, False]


SAVE = "    sw.save(sys.argv[1], model)"


@pytest.mark.parametrize(
    ("engine", "ending"),
    [
        ("ddp", "    if sw.world().is_main:\n        sw.save(sys.argv[1], model)"),
        pytest.param("fsdp", "if sw.world().is_main:\n    sw.export(model, path=sys.argv[1])", marks=pytest.mark.slow),
        pytest.param("ddp", "if sw.world().rank:\n    sw.save(sys.argv[1], model)", marks=pytest.mark.slow),
    ],
    ids=["in the loop", "at the end", "after the main rank has ended"],
)
def test_a_save_on_one_rank_alone_is_not_equal(tmp_path, engine, ending):
    status, (row,) = check(tmp_path, engine, (SAVE, ending))
    assert status == 1 and "refused" in row and ("save" in row or "export" in row), row


@pytest.mark.slow
def test_a_script_may_read_back_what_it_saved(tmp_path):
    status, (row, note) = check(tmp_path, "fsdp", (SAVE, f"{SAVE}\nsw.load(sys.argv[1], model)\nopen(sys.argv[1])"))
    assert (status, row.split()) == (0, ["fsdp", "equal"]) and "saves are moved" in note
