"""`shardwright check` passes a right script, and catches real mistakes."""

import pytest

from harness.programs import shardwright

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


def check(tmp_path, engines, *edits):
    text = SCRIPT
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "train.py").write_text(text)
    done = shardwright("check", tmp_path / "train.py", "--engines", *engines.split(), tmp_path / "saved", check=False)
    assert not (tmp_path / "saved").exists()
    return done.returncode, done.stdout.splitlines()[1:]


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
